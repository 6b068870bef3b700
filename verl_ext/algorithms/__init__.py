"""Advantages, rejection and rewards. Nothing here imports verl."""
