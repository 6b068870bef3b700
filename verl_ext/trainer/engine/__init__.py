"""The forward and backward passes over packed sequences."""
