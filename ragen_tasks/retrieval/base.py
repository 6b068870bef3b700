"""What every retriever offers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ragen_tasks.errors import ServerError

#: A longer query is cut, so that no reply of a model can pass a server's limit.
MAX_QUERY_CHARS = 2000


class Passage(NamedTuple):
    title: str
    text: str

    @property
    def contents(self) -> str:
        """The passage as Search-R1's corpus spells it, which is what its encoder reads."""
        return f'"{self.title}"\n{self.text}' if self.title else self.text


class Hit(NamedTuple):
    row: int  # the passage's place in its corpus, from 0
    score: float


class RetrieverError(ServerError):
    """A search failed for good. That is never the policy's fault."""


class Retriever(Protocol):
    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """For each query, at most `top_k` passages, the best first."""


class Index(Protocol):
    def rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        """For each query, at most `top_k` hits, the best first."""

    def describe(self) -> dict[str, Any]:
        """Plain JSON with all that decides the ranking."""
