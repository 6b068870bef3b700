"""The `+ext=` configs, their schema, and the choice of hardware."""
