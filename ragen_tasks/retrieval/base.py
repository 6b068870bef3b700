"""What every retriever offers."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from cachetools import LRUCache

from ragen_tasks.data.passages import Passage
from ragen_tasks.errors import ServerError

#: A longer query is cut, so that no reply of a model can pass a server's limit.
MAX_QUERY_CHARS = 2000

T = TypeVar("T")


class Hit(NamedTuple):
    row: int  # the passage's place in its corpus, from 0
    score: float


class RetrieverError(ServerError):
    """A search failed for good. That is never the policy's fault."""


class Retriever(Protocol):
    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """For each query, at most `top_k` passages, the best first."""


class Ranker(Protocol):
    def rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        """For each query, at most `top_k` hits, the best first."""

    def describe(self) -> dict[str, Any]:
        """Plain JSON with all that decides the ranking."""


class QueryCache(Generic[T]):
    """Passes on only the queries that it has not met, each once, in one call. It is not thread-safe."""

    def __init__(self, search: Callable[[Sequence[str], int], list[T]], size: int = 20_000) -> None:
        self._search = search
        self._found: LRUCache[tuple[str, int], T] = LRUCache(size)

    def __call__(self, queries: Sequence[str], top_k: int) -> list[T]:
        found = {query: self._found[query, top_k] for query in queries if (query, top_k) in self._found}
        if new := [query for query in dict.fromkeys(queries) if query not in found]:
            for query, result in zip(new, self._search(new, top_k), strict=True):
                found[query] = self._found[query, top_k] = result
        return [found[query] for query in queries]
