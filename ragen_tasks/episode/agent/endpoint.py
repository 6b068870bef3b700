"""The HTTP server of one episode."""

import os
import resource
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache

from aiohttp import web

from ragen_tasks.episode.agent.protocol import MODEL, ApiError, BodyReader, ChatRequest, Completion
from ragen_tasks.episode.agent.responses import ResponsesRequest

HOST = "127.0.0.1"
MAX_BODY_BYTES = 32 * 2**20
_OPEN_FILES = 8192
_APIS: dict[str, type[ChatRequest]] = {"/v1/chat/completions": ChatRequest, "/v1/responses": ResponsesRequest}

Complete = Callable[[ChatRequest], Awaitable[Completion]]


@asynccontextmanager
async def serving(complete: Complete, refused: Callable[[ApiError], None]) -> AsyncIterator[tuple[str, str]]:
    """Serve OpenAI's APIs on a free loopback port. Yields the base URL and the only key that it accepts.

    `refused` is told of each error that the holder of the key is sent.
    """
    _prepare_the_process()
    key, bodies = f"sk-{secrets.token_hex(16)}", BodyReader()

    async def handle(request: web.BaseRequest) -> web.Response:
        try:
            if not secrets.compare_digest(_bearer(request), key.encode()):
                raise ApiError("Use session.api_key, which is valid for one episode.", "invalid_api_key", 401)
            return await _route(request, bodies, complete)
        except ApiError as error:
            if error.status != 401:
                refused(error)
            return web.json_response(error.body(), status=error.status, headers={"x-should-retry": "false"})

    runner = web.ServerRunner(web.Server(handle, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, 0).start()
        yield f"http://{HOST}:{runner.addresses[0][1]}/v1", key
    finally:
        await runner.cleanup()


async def _route(request: web.BaseRequest, bodies: BodyReader, complete: Complete) -> web.Response:
    if (request.method, request.path) == ("GET", "/v1/models"):
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "ragen-agent-eval"}
        return web.json_response({"object": "list", "data": [model]})
    if request.method != "POST" or request.path not in _APIS:
        raise ApiError(f"{request.path} is not served. Post to {' or '.join(_APIS)}.", "unknown_url", 404)
    try:
        chat = _APIS[request.path].read(bodies.read(await request.clone(client_max_size=MAX_BODY_BYTES).read()))
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"A request may have {MAX_BODY_BYTES:,} bytes.", "request_too_large", 413) from None
    completion = await complete(chat)
    if chat.stream:
        return web.Response(text="".join(chat.events(completion)), content_type="text/event-stream")
    return web.json_response(chat.body(completion))


def _bearer(request: web.BaseRequest) -> bytes:
    return request.headers.get("Authorization", "").removeprefix("Bearer ").encode(errors="replace")


@cache
def _prepare_the_process() -> None:
    """Agents make their own clients. Those must bypass any proxy, and their sockets must fit the limit on files."""
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if others != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [others, HOST]))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))
