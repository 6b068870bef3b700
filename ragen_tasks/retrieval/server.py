"""A server for Search-R1's protocol. Requests that arrive together are searched together."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field, ValidationError

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import MAX_QUERY_CHARS, RetrieverError
from ragen_tasks.retrieval.local import LocalRetriever
from ragen_tasks.retrieval.settings import UNIX
from ragen_tasks.utils.batcher import Batcher

MAX_REQUEST_BYTES = 8 * 2**20
MAX_TOP_K = 100
MAX_HITS = 65_536  # queries x topk
_EXAMPLE = 'Send {"queries": ["text"], "topk": 3}.'


class _Search(BaseModel):
    queries: list[str] = Field(fail_fast=True)
    topk: int | None = Field(None, ge=0, le=MAX_TOP_K)  # null and 0 ask for the server's own
    return_scores: bool = False


def make_app(retriever: LocalRetriever, default_top_k: int = 3) -> FastAPI:
    app = FastAPI(openapi_url=None)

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

    @app.post("/retrieve")
    async def retrieve(request: Request) -> Response:
        search = await _read(request, default_top_k)
        try:
            return Response(await batcher.submit(search), media_type="application/json")
        except RetrieverError as error:
            raise HTTPException(500, str(error)) from None

    @app.get("/info")
    async def info() -> dict[str, Any]:
        return {"format_version": 1, **retriever.describe()}

    return app


async def _read(request: Request, default_top_k: int) -> _Search:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send fewer queries.")
    try:
        search = _Search.model_validate(json.loads(body))
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}. {_EXAMPLE}") from None
    except (ValueError, RecursionError):
        raise HTTPException(422, f"The body is not JSON. {_EXAMPLE}") from None
    if len(search.queries) * (search.topk or default_top_k) > MAX_HITS:
        raise HTTPException(413, f"Queries times topk may be {MAX_HITS:,} at most. Send fewer queries.")
    search.queries = [valid_unicode(query[:MAX_QUERY_CHARS]) for query in search.queries]
    return search


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A socket on which requests already queue, and its URL. Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error}). Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer waits 40 ms for an ACK
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/retrieve"


def make_server(retriever: LocalRetriever, default_top_k: int = 3) -> uvicorn.Server:
    app = make_app(retriever, default_top_k)
    return uvicorn.Server(uvicorn.Config(app, loop="asyncio", lifespan="off", log_config=None, log_level="warning"))


@contextmanager
def serving(retriever: LocalRetriever) -> Iterator[str]:
    """Serve this user's processes alone, from a thread, on a socket in a private folder. Yields its address."""
    with TemporaryDirectory(prefix="ragen_") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/retriever")
        listener.listen(1024)
        server = make_server(retriever)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield UNIX + path
        finally:
            server.should_exit = True
            thread.join()
