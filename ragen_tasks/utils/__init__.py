"""Plumbing that knows nothing of tasks."""
