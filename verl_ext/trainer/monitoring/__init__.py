"""Watching a run: its metrics, its warnings and its workers."""
