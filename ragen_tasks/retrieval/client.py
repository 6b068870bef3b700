"""A client for Search-R1's protocol: POST /retrieve."""

import json
import re
from collections.abc import Sequence
from typing import Any

from yarl import URL

from ragen_tasks.data.passages import Passage, passage_of
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.remote.retries import Server, SetupError, TransientError
from ragen_tasks.remote.transport import Transport
from ragen_tasks.retrieval.base import QueryCache, RetrieverError
from ragen_tasks.retrieval.settings import UNIX
from ragen_tasks.utils.secrets import variables_in, with_variables
from ragen_tasks.utils.threads import run_blocking

ATTEMPTS = 4
FIRST_PAUSE = 1.0  # seconds; each later one is twice as long
_QUERIES_A_REQUEST = 128  # even at their longest, these fit the limits of `verl-ext serve`


class RetrieverSetupError(RetrieverError, SetupError):
    """The retriever refuses every search, so the run stops."""


class HttpRetriever:
    """`timeout` bounds each attempt, in seconds."""

    def __init__(self, url: str, timeout: float = 60) -> None:
        socket = url.removeprefix(UNIX) if url.startswith(UNIX) else None
        address = URL("http://localhost" if socket else with_variables(url))
        self.url = address.with_path(address.path.rstrip("/") or "/retrieve", keep_query=True)
        self._server = Server(str(self.url), variables_in(url))
        self._transport = Transport(timeout, "env.timeout", socket=socket)
        self._cache = QueryCache(self._search)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        batches = (queries[start : start + _QUERIES_A_REQUEST] for start in range(0, len(queries), _QUERIES_A_REQUEST))
        return [list(passages) for batch in batches for passages in self._cache(batch, top_k)]

    def describe(self) -> dict[str, Any]:
        """What `verl-ext serve` says of itself. Other servers name no corpus."""
        url = self._server.public_url
        try:
            info = run_blocking(self._call(self.url.with_name("info", keep_query=True)))
            return {"corpus": dict(info["corpus"]), "retriever": {**info["retriever"], "url": url}}
        except (ServerError, TransientError, LookupError, TypeError, ValueError):
            return {"corpus": {"name": "not named by the server"}, "retriever": {"name": "http", "url": url}}

    def _search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        # Always with scores: Search-R1's server cannot answer without.
        request = {"queries": queries, "topk": top_k, "return_scores": True}

        async def attempt() -> list[list[Passage]]:
            return _passages(await self._call(self.url, request), len(queries), top_k)

        try:
            return run_blocking(self._server.patiently(attempt, ATTEMPTS, FIRST_PAUSE))
        except (ServerError, TransientError) as error:
            kind = RetrieverSetupError if isinstance(error, SetupError) else RetrieverError
            cause = re.sub(r"^HTTP (\d+):", r"answered \1", self._server.shown(str(error)))
            ending = ", in the last of its attempts" if isinstance(error, TransientError) else ""
            raise kind(f"The retriever at {self._server.public_url} {cause}{ending}.") from None

    async def _call(self, url: URL, request: Any = None) -> Any:
        response = await self._transport.send(url, request)
        start = self._server.check(response._replace(text=repr(response.text[:4096]), sent=str(request)))
        if start.status != 200:
            raise RetrieverError(self._server.cause(start))
        try:
            return json.loads(response.text.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            raise TransientError(f"answered {self._server.shown(start.text)[:200]}, which is not JSON") from None


def _passages(answer: Any, queries: int, top_k: int) -> list[list[Passage]]:
    """A query may find fewer than `top_k`, but a missing list would shift results to other queries."""
    results = answer.get("result") if isinstance(answer, dict) else None
    if not isinstance(results, list) or not all(isinstance(hits, list) for hits in results):
        raise TransientError(f'answered with no list of lists under "result": {answer!s:.4096}')
    if len(results) != queries:
        raise TransientError(f"answered {len(results)} results for {queries} queries")
    return [[_passage(hit) for hit in hits[:top_k]] for hits in results]


def _passage(hit: Any) -> Passage:
    document = hit.get("document", hit) if isinstance(hit, dict) else hit
    try:
        return passage_of(document if isinstance(document, dict) else {"contents": document}, "")
    except InputError:
        raise TransientError(f'answered a hit that has no "contents": {hit!s:.4096}') from None
