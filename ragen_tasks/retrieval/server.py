"""A server for Search-R1's protocol. Requests that arrive together are searched together."""

import json
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import MAX_QUERY_CHARS, RetrieverError
from ragen_tasks.retrieval.local import LocalRetriever
from ragen_tasks.retrieval.settings import UNIX
from ragen_tasks.utils.batcher import Batcher
from ragen_tasks.utils.threads import run_blocking

MAX_REQUEST_BYTES = 8 * 2**20
MAX_TOP_K = 100
MAX_HITS = 65_536  # queries x topk
_EXAMPLE = 'Send {"queries": ["text"], "topk": 3}.'


class _Search(BaseModel):
    queries: list[str] = Field(fail_fast=True)
    topk: int | None = Field(None, ge=0, le=MAX_TOP_K)  # null and 0 ask for the server's own
    return_scores: bool = False


def make_app(retriever: LocalRetriever, default_top_k: int = 3) -> web.Application:
    """POST /retrieve, and GET /info."""

    def answer(searches: list[_Search]) -> list[str]:
        hits = {}
        for top_k in {search.topk for search in searches}:
            queries = [query for search in searches if search.topk == top_k for query in search.queries]
            hits[top_k] = dict(zip(queries, retriever.rank(queries, top_k or default_top_k), strict=True))

        def entry(row: int, score: float, scored: bool) -> Any:
            document = retriever.corpus.document(row)
            return {"document": document, "score": score} if scored else document

        return [
            json.dumps({"result": [[entry(*hit, s.return_scores) for hit in hits[s.topk][q]] for q in s.queries]})
            for s in searches
        ]

    batcher = Batcher(answer, max_size=64)

    async def retrieve(request: web.Request) -> web.Response:
        search = await _read(request, default_top_k)
        try:
            return web.json_response(text=await batcher.submit(search))
        except RetrieverError as error:
            raise _error(web.HTTPInternalServerError, str(error)) from None

    async def info(request: web.Request) -> web.Response:
        return web.json_response({"format_version": 1, **retriever.describe()})

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.post("/retrieve", retrieve), web.get("/info", info)])
    return app


def _error(kind: Callable[..., web.HTTPError], message: str) -> web.HTTPError:
    return kind(text=json.dumps({"detail": message}), content_type="application/json")


async def _read(request: web.Request, default_top_k: int) -> _Search:
    too_large, unreadable = partial(web.HTTPRequestEntityTooLarge, 0, 0), web.HTTPUnprocessableEntity
    try:
        search = _Search.model_validate(json.loads(await request.read()))
    except web.HTTPRequestEntityTooLarge:
        raise _error(too_large, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send fewer queries.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise _error(unreadable, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}. {_EXAMPLE}") from None
    except (ValueError, RecursionError):
        raise _error(unreadable, f"The body is not JSON. {_EXAMPLE}") from None
    if len(search.queries) * (search.topk or default_top_k) > MAX_HITS:
        raise _error(too_large, f"Queries times topk may be {MAX_HITS:,} at most. Send fewer queries.")
    search.queries = [valid_unicode(query[:MAX_QUERY_CHARS]) for query in search.queries]
    return search


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A socket on which requests already queue, and its URL. Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error}). Give another --host or --port.") from None
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/retrieve"


def serve(retriever: LocalRetriever, listener: socket.socket, default_top_k: int) -> None:
    """Answer requests until the program is interrupted."""
    web.run_app(make_app(retriever, default_top_k), sock=listener, access_log=None, print=None)


@contextmanager
def serving(retriever: LocalRetriever) -> Iterator[str]:
    """Serve this user's processes alone, on a socket in a private folder. Yields its address."""

    async def start(path: str) -> web.AppRunner:
        runner = web.AppRunner(make_app(retriever), access_log=None)
        await runner.setup()
        await web.UnixSite(runner, path, backlog=1024).start()
        return runner

    with TemporaryDirectory(prefix="ragen_") as folder:
        runner = run_blocking(start(f"{folder}/retriever"))
        try:
            yield f"{UNIX}{folder}/retriever"
        finally:
            run_blocking(runner.cleanup())
