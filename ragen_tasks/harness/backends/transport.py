"""Getting one request of an lm-eval API model to its server."""

import asyncio
import copy
import json
import ssl
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import requests
from lm_eval.api.model import LM

from ragen_tasks.harness.backends.base import author
from ragen_tasks.remote.retries import Response, TransientError, Trouble, may_use_proxy
from ragen_tasks.utils.threads import Worker


class Transport(ABC):
    """Sends payloads to the model's `base_url`, with its headers."""

    def __init__(self, lm: LM) -> None:
        self._lm = lm

    async def send(self, prompt: Any, payload: dict[str, Any]) -> Response:
        """The server's response, or a `TransientError`. `timeout` covers all of it, however the bytes trickle in."""
        try:
            return await asyncio.wait_for(self._send(prompt, payload), self._lm.timeout)
        except (asyncio.TimeoutError, requests.Timeout):
            raise TransientError(f"no response in {self._lm.timeout} s (timeout in --model_args)") from None
        except (aiohttp.ClientError, requests.RequestException) as error:  # its text holds the address
            raise TransientError(f"no response ({type(error).__name__})", Trouble.OUTAGE) from None

    @abstractmethod
    async def _send(self, prompt: Any, payload: dict[str, Any]) -> Response: ...

    async def close(self) -> None:  # noqa: B027 (optional)
        """Close the open connections."""


class _Pooled(Transport):
    """What lm-eval's `model_call` does, over connections that stay open.

    aiohttp is lm-eval's own client for concurrent requests. With dozens in flight, requests and httpx take several
    times its CPU time, and episodes then wait for the client and not for the server.
    """

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        lm = self._lm
        found = requests.Session().merge_environment_settings(lm.base_url, {}, None, lm.verify_certificate, None)
        proxy = requests.utils.select_proxy(lm.base_url, found["proxies"])
        is_verified = bool(lm.base_url.startswith("https") and found["verify"])
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=is_verified and _trusting(lm.ca_cert_path or found["verify"])),
            headers=lm.header,
            proxy=proxy if may_use_proxy(httpx.URL(lm.base_url)) else None,
            timeout=aiohttp.ClientTimeout(),
        )

    async def _send(self, prompt: Any, payload: dict[str, Any]) -> Response:
        async with self._session.post(self._lm.base_url, json=payload) as response:
            text = (await response.read()).decode(errors="replace")
            return Response(response.status, text, response.headers.get("Retry-After"))

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()


def _trusting(certificates: Any) -> ssl.SSLContext:
    """True stands for the usual ones."""
    path = Path(requests.utils.DEFAULT_CA_BUNDLE_PATH if certificates is True else certificates)
    return ssl.create_default_context(capath=path) if path.is_dir() else ssl.create_default_context(cafile=path)


class _OwnClient(Transport):
    """For a model with a `model_call` of its own, such as `litellm`. That blocks, so each call gets a thread."""

    async def _send(self, prompt: Any, payload: dict[str, Any]) -> Response:
        client, worker = copy.copy(self._lm), Worker()
        client._create_payload = lambda *args, **kwargs: dict(payload)
        try:
            body = await worker.run(lambda: client.model_call([prompt], generate=True, gen_kwargs={}))
        except requests.HTTPError as error:
            return Response(error.response.status_code, error.response.text, error.response.headers.get("Retry-After"))
        except Exception as error:
            if not isinstance(status := getattr(error, "status_code", None), int):
                raise
            return Response(status, str(error))
        finally:
            worker.stop()
        return Response(200, json.dumps(body, default=str))


def open_transport(lm: LM) -> Transport:
    """The one that suits the model's class."""
    return _Pooled(lm) if author(lm, "model_call") == "TemplateAPI" else _OwnClient(lm)
