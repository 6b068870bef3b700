"""What every retriever offers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Passage(NamedTuple):
    title: str
    text: str


class Retriever(Protocol):
    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """For each query, at most `top_k` passages, the best first."""
