"""The tool of lookout.yaml."""

from typing import Any


class Lookout:
    """Sees one ship, whose parts are the columns of its question."""

    def __init__(self, instance: dict[str, Any]) -> None:
        self._colours = instance["row"]

    def search(self, query: str) -> str:
        """Gives the colour of a part of the ship."""
        return self._colours.get(query.strip(), "nothing")
