"""A client for Search-R1's protocol: POST /retrieve."""

import json
import re
import time
from collections.abc import Sequence
from typing import Any

import httpx
from tenacity import Retrying

from ragen_tasks.data.passages import passage_of
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.remote.retries import Response, Server, SetupError, TransientError, Trouble, may_use_proxy
from ragen_tasks.retrieval.base import Passage, RetrieverError
from ragen_tasks.retrieval.cache import QueryCache
from ragen_tasks.retrieval.settings import UNIX
from ragen_tasks.utils.secrets import variables_in, with_variables

ATTEMPTS = 4
FIRST_PAUSE = 1.0  # seconds; each later one is twice as long
MAX_ANSWER_BYTES = 256 * 2**20
_QUERIES_A_REQUEST = 128  # even at their longest, these fit the limits of `verl-ext serve`


class RetrieverSetupError(RetrieverError, SetupError):
    """The retriever refuses every search, so the run stops."""


class HttpRetriever:
    """`timeout` bounds each attempt, in seconds."""

    def __init__(self, url: str, timeout: float = 60) -> None:
        is_socket = url.startswith(UNIX)
        address = httpx.URL("http://localhost" if is_socket else with_variables(url))
        transport = httpx.HTTPTransport(uds=url.removeprefix(UNIX)) if is_socket else None
        self.url = address.copy_with(path=address.path.rstrip("/") or "/retrieve")
        self._server = Server(str(self.url), variables_in(url))
        self._timeout = timeout
        self._client = httpx.Client(timeout=timeout, trust_env=may_use_proxy(address), transport=transport)
        self._cache = QueryCache(self._search)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        batches = (queries[start : start + _QUERIES_A_REQUEST] for start in range(0, len(queries), _QUERIES_A_REQUEST))
        return [list(passages) for batch in batches for passages in self._cache(batch, top_k)]

    def describe(self) -> dict[str, Any]:
        """What `verl-ext serve` says of itself. Other servers name no corpus."""
        url = self._server.public_url
        try:
            info = self._call("GET", self.url.join("info").copy_with(query=self.url.query or None))
            return {"corpus": dict(info["corpus"]), "retriever": {**info["retriever"], "url": url}}
        except (ServerError, TransientError, LookupError, TypeError, ValueError):
            return {"corpus": {"name": "not named by the server"}, "retriever": {"name": "http", "url": url}}

    def _search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        # Always with scores: Search-R1's server cannot answer without.
        request = {"queries": queries, "topk": top_k, "return_scores": True}
        retrying = Retrying(**self._server.retry_policy(ATTEMPTS, FIRST_PAUSE))
        try:
            return retrying(lambda: _passages(self._call("POST", self.url, request), len(queries), top_k))
        except (ServerError, TransientError) as error:
            kind = RetrieverSetupError if isinstance(error, SetupError) else RetrieverError
            cause = re.sub(r"^HTTP (\d+):", r"answered \1", self._server.shown(str(error)))
            attempts = f", in the last of {retrying.statistics['attempt_number']} attempts"
            ending = attempts if isinstance(error, TransientError) else ""
            raise kind(f"The retriever at {self._server.public_url} {cause}{ending}.") from None

    def _call(self, method: str, url: httpx.URL, request: Any = None) -> Any:
        deadline, body = time.monotonic() + self._timeout, bytearray()
        try:
            with self._client.stream(method, url, json=request) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if time.monotonic() > deadline:  # httpx times each read, which a trickle never exceeds
                        raise httpx.ReadTimeout("")
                    if len(body) > MAX_ANSWER_BYTES:
                        raise RetrieverError(f"answered with over {MAX_ANSWER_BYTES:,} bytes")
        except httpx.TimeoutException:
            raise TransientError(f"gave no answer within env.timeout ({self._timeout:g} s)") from None
        except httpx.HTTPError as error:
            cause = self._server.shown(f"could not be reached ({type(error).__name__}: {error})")
            raise TransientError(cause, Trouble.OUTAGE) from None

        start = repr(body[:4096].decode(errors="replace"))
        retry_after = response.headers.get("Retry-After")
        answer = self._server.check(Response(response.status_code, start, retry_after, sent=str(request)))
        if answer.status != 200:
            raise RetrieverError(self._server.cause(answer))
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise TransientError(f"answered {self._server.shown(start)[:200]}, which is not JSON") from None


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
