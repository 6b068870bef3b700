"""OpenEnv's wire protocol. Over HTTP each request gets a new environment, so an episode needs the WebSocket."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.remote.retries import TransientError
from ragen_tasks.remote.transport import Transport, route
from ragen_tasks.user_code.blame import BadResult
from ragen_tasks.utils.threads import run_blocking

SCHEMA_SECONDS = 30
#: How long to pause before asking a full server for a session again.
PAUSE_SECONDS = 0.1


class InvalidAction(Exception):
    """The model's action does not fit the schema. The message is for the model."""


class _Full(Exception):
    """All of the server's sessions are taken."""


def fetch_schema(url: str) -> dict[str, Any]:
    """The JSON schemas of the server's `action` and `observation`."""
    try:
        response = run_blocking(Transport(SCHEMA_SECONDS, "for its schema").send(URL(url) / "schema"))
    except TransientError as error:
        raise InputError(f"env_id: {url} does not answer: it {error}. Start the OpenEnv server first.") from None
    with suppress(ValueError, KeyError, TypeError):
        if isinstance((schema := json.loads(response.text))["action"], dict):
            return schema
    raise InputError(f"env_id: {url} is no OpenEnv server: /schema gave HTTP {response.status} and no schema.")


class OpenEnvSession:
    """One environment on the server.

    Args:
        url: The server's, for HTTP.
        sessions_wanted: How many this process keeps open at once.
        timeout: The time limit of a reset. A full server is waited for until just before it.
    """

    def __init__(self, url: str, sessions_wanted: int, timeout: float | None) -> None:
        self._url, self._sessions_wanted, self._timeout = url, sessions_wanted, timeout
        self._http: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._awaits_answer = False
        self._next: asyncio.Future[aiohttp.WSMessage] | None = None  # aiohttp answers pings only while it reads

    async def reset(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Connect, and give the first `observation`, `reward` and `done`."""
        self._http = aiohttp.ClientSession()
        clock = asyncio.get_running_loop().time
        started = clock()
        while True:
            try:
                self._socket = await self._http.ws_connect(f"{self._url}/ws", **route(URL(self._url).origin()))
                self._listen()
                return await self._ask("reset", arguments)
            except (aiohttp.ClientError, OSError) as error:
                raise ServerError(f"the OpenEnv server at {self._url} gave no session: {error}") from error
            except InvalidAction as error:
                raise InputError(f"env: the OpenEnv server refuses these arguments for its reset: {error}") from None
            except _Full:
                if self._timeout and clock() - started > 0.9 * self._timeout:
                    raise ServerError(
                        f"the OpenEnv server at {self._url} had no free session. Raise its max_concurrent_envs to "
                        "max_open_envs times the number of processes that play"
                    ) from None
            await self._socket.close()  # type: ignore[union-attr]
            await asyncio.sleep(PAUSE_SECONDS)

    async def step(self, action: Mapping[str, Any]) -> dict[str, Any]:
        """The next `observation`, `reward` and `done`."""
        return await self._ask("step", action)

    async def close(self) -> None:
        """End the session. The server frees it before it closes the socket, so the next episode finds room."""
        try:
            if self._socket and not (self._socket.closed or self._awaits_answer):
                with suppress(ConnectionError):
                    await self._socket.send_json({"type": "close"})
                    await self._receive()
        finally:
            if self._next:
                self._next.cancel()
            if self._http:
                await self._http.close()

    def _listen(self) -> None:
        assert self._socket
        self._next = asyncio.ensure_future(self._socket.receive())

    async def _receive(self) -> aiohttp.WSMessage:
        assert self._next
        message = await self._next
        if message.type is aiohttp.WSMsgType.TEXT:
            self._listen()
        return message

    async def _ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        assert self._socket
        self._awaits_answer = True
        with suppress(ConnectionError):  # a server that refuses the session says why, and closes at once
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._receive()
        self._awaits_answer = False
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise ServerError(f"the OpenEnv server at {self._url} gave no answer to a {kind}: the connection ended")
        answer = message.json()
        if answer["type"] == "error":
            raise self._error(kind, answer["data"])
        return answer["data"]

    def _error(self, kind: str, error: Mapping[str, Any]) -> Exception:
        if error.get("code") == "VALIDATION_ERROR":
            problems = [f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.get("errors", [])]
            return InvalidAction(f"{'; '.join(problems)}.")
        if error.get("code") == "EXECUTION_ERROR" and kind == "step":
            return BadResult(f"the OpenEnv server's step raised: {error.get('message')}")
        if error.get("code") != "CAPACITY_REACHED":
            return ServerError(f"the OpenEnv server's {kind} failed: {error.get('message')}")
        if (allowed := error["max_sessions"]) < self._sessions_wanted:
            return InputError(
                f"max_open_envs is {self._sessions_wanted}, and the OpenEnv server allows {allowed}. Lower it, or "
                "raise the server's max_concurrent_envs."
            )
        return _Full()
