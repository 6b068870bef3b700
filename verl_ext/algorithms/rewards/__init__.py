"""What an episode of the retrieval agent earns."""
