"""The searches of a task's episodes, in batches."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from ragen_tasks.retrieval import Passage, Retriever, RetrieverError
from ragen_tasks.utils.batcher import Batcher

logger = logging.getLogger(__name__)

#: The user is warned, once, when more than this share of at least so many queries has found nothing.
MAX_EMPTY_SHARE, MIN_QUERIES = 0.3, 10

_Found = list[Passage] | RetrieverError


class Searcher:
    """Searches that arrive together are one call of their retriever. A query that it refuses fails alone."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self._batcher = Batcher(self._search_all, max_size=1024)
        self._probes = count(1)
        self._queries, self._empty, self._has_warned = 0, 0, False

    async def search(self, retriever: Retriever, query: str) -> list[Passage]:
        """The best passages. It raises `RetrieverError` if this query has none to be had."""
        found = await self._batcher.submit((retriever, query))
        if isinstance(found, RetrieverError):
            raise RetrieverError(str(found))
        self._count(query, found)
        return found

    def _count(self, query: str, found: list[Passage]) -> None:
        self._queries += 1
        self._empty += not found
        is_many = self._queries >= MIN_QUERIES and self._empty > MAX_EMPTY_SHARE * self._queries
        if is_many and not found and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%d of %d searches found nothing, such as %.80r. If the queries make sense, check that the corpus is "
                "the right one and in their language, or set env.retriever to faiss.",
                *(self._empty, self._queries, query),
            )

    def _search_all(self, searches: list[tuple[Retriever, str]]) -> list[_Found]:
        queries_of: dict[Retriever, dict[str, None]] = defaultdict(dict)
        for retriever, query in searches:
            queries_of[retriever][query] = None
        found = {
            retriever: dict(zip(queries, self._search(retriever, list(queries)), strict=True))
            for retriever, queries in queries_of.items()
        }
        return [found[retriever][query] for retriever, query in searches]

    def _search(self, retriever: Retriever, queries: Sequence[str]) -> Sequence[_Found]:
        try:
            return retriever.search(queries, self._top_k)
        except RetrieverError as error:
            if len(queries) == 1 or not self._is_up(retriever):
                return [error] * len(queries)
        return [self._search(retriever, [query])[0] for query in queries]

    def _is_up(self, retriever: Retriever) -> bool:
        """Whether it answers a harmless query. Each is new, so that no cache answers in its place."""
        try:
            retriever.search([f"test query {next(self._probes)}"], self._top_k)
        except RetrieverError:
            return False
        return True
