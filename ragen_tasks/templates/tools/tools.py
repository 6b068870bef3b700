"""A tool is a function. Its schema comes from its type hints and docstring, and the model sees what it raises."""

from datetime import date


def days_between(first: str, last: str) -> int:
    """Counts the days from one date to another.

    Args:
        first: The earlier date, as YYYY-MM-DD.
        last: The later date, as YYYY-MM-DD.
    """
    return (date.fromisoformat(last) - date.fromisoformat(first)).days
