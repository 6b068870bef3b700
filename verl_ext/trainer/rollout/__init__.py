"""Playing episodes in verl's workers, and bringing them to the trainer."""
