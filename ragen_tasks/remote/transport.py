"""Getting one request to a server, over connections that the whole process shares."""

import asyncio
import atexit
import os
import ssl
from collections.abc import Awaitable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp
import requests
from yarl import URL

from ragen_tasks.errors import ServerError
from ragen_tasks.remote.retries import Response, TransientError, Trouble, may_use_proxy
from ragen_tasks.utils.threads import on_background_loop, run_blocking

MAX_RESPONSE_BYTES = 256 * 2**20


class Transport:
    """Sends JSON from any event loop, through the proxy that the environment names.

    Args:
        timeout: For a whole request, in seconds, however the bytes trickle in.
        setting: The name of the user's setting for that.
        headers: Of each request. A user and password in an address replace `Authorization`.
        verify: Whether to check certificates, or the file or folder of those to trust.
        socket: The path of a Unix socket, in place of the addresses' host.
    """

    def __init__(
        self,
        timeout: float,
        setting: str,
        headers: Mapping[str, str] | None = None,
        verify: bool | str = True,
        socket: str | None = None,
    ) -> None:
        self._timeout, self._setting = timeout, setting
        self._headers, self._verify, self._socket = headers or {}, verify, socket

    async def send(self, url: URL, payload: Any = None) -> Response:
        """The response to a POST, or to a GET if there is no payload. Else it raises `TransientError`."""
        return await on_background_loop(self.in_time(self._send(url, payload)))

    async def in_time(self, request: Awaitable[Response]) -> Response:
        """The response to a request by any client, with the errors of `send`."""
        try:
            return await asyncio.wait_for(request, self._timeout)
        except (asyncio.TimeoutError, requests.Timeout):
            raise TransientError(f"gave no answer in {self._timeout:g} s ({self._setting})") from None
        except (aiohttp.ClientError, requests.RequestException) as error:  # its text holds the address
            raise TransientError(f"could not be reached ({type(error).__name__})", Trouble.OUTAGE) from None

    async def _send(self, url: URL, payload: Any) -> Response:
        headers = {name: value for name, value in self._headers.items() if not (url.user and name == "Authorization")}
        method, options = "GET" if payload is None else "POST", route(url.origin(), self._verify)
        session, body = _session(self._socket, os.getpid()), bytearray()
        async with session.request(method, url, json=payload, headers=headers, **options) as response:
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise ServerError(f"answered with over {MAX_RESPONSE_BYTES:,} bytes")
            return Response(response.status, body.decode(errors="replace"), response.headers.get("Retry-After"))


def route(origin: URL, verify: bool | str = True) -> dict[str, Any]:
    """aiohttp's `proxy` and `ssl` for a server, from the variables that lm-eval's own requests heed."""
    if origin.scheme == "http" and not may_use_proxy(str(origin)):
        return {}
    return _route(str(origin), verify)


@cache
def _route(origin: str, verify: bool | str) -> dict[str, Any]:
    found = requests.Session().merge_environment_settings(origin, {}, None, verify, None)
    proxy = requests.utils.select_proxy(origin, found["proxies"]) if may_use_proxy(origin) else None
    if not found["verify"]:
        return {"proxy": proxy, "ssl": False}
    path = Path(requests.utils.DEFAULT_CA_BUNDLE_PATH if found["verify"] is True else found["verify"])
    trusted = ssl.create_default_context(capath=path) if path.is_dir() else ssl.create_default_context(cafile=path)
    if found["verify"] is True:
        trusted.load_default_certs()  # the system's, and those of SSL_CERT_FILE
    return {"proxy": proxy, "ssl": trusted}


@cache
def _session(socket: str | None, process: int) -> aiohttp.ClientSession:
    """A forked process gets its own, and leaves its parent's alone."""
    connector = aiohttp.UnixConnector(socket, limit=0) if socket else aiohttp.TCPConnector(limit=0)
    no_limit = aiohttp.ClientTimeout()
    session = aiohttp.ClientSession(connector=connector, timeout=no_limit, cookie_jar=aiohttp.DummyCookieJar())
    atexit.register(lambda: os.getpid() == process and run_blocking(session.close()))
    return session
