"""Entries: their format, their submission and their replay."""
