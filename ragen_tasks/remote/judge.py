"""A client for a model behind an OpenAI-compatible API, such as a judge."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
from tenacity import AsyncRetrying

from ragen_tasks.errors import ServerError
from ragen_tasks.remote.completions import Endpoint, is_unfinished, neutral_sampling, only_choice
from ragen_tasks.remote.retries import Response, Server, SetupError, TransientError, Trouble, may_use_proxy
from ragen_tasks.utils.secrets import variables_in, with_variables
from ragen_tasks.utils.threads import Slots

ATTEMPTS = 3
FIRST_PAUSE = 1.0  # seconds; each later one is twice as long


class NoAnswer(ServerError):
    """The server kept failing, as against refusing one request or truncating its reply."""


class ChatClient:
    """Asks for greedy replies, from any event loop, under the policy of `ragen_tasks.remote.retries`.

    Args:
        base_url: Such as http://localhost:8000/v1.
        model: The name that the server knows.
        timeout: For the whole of each attempt, in seconds.
        max_tokens: The limit of a reply.
        concurrency: How many requests one event loop may have in flight.
        api_key: The only one that is sent. None of OpenAI's environment variables is read.
        settings: What messages put before "timeout" and "max_tokens" to name the user's settings.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        timeout: float = 60,
        max_tokens: int = 1024,
        concurrency: int = 16,
        api_key: str = "",
        settings: str = "",
    ) -> None:
        url = httpx.URL(with_variables(base_url))
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        self._model, self._timeout, self._max_tokens = model, timeout, max_tokens
        self._api_key, self._settings = api_key.strip(), settings
        self._server = Server(str(url), [self._api_key, *variables_in(base_url)])
        self._endpoint = Endpoint(self._server, neutral_sampling(str(url)))
        self._slots = Slots(concurrency)
        self._tls = httpx.create_ssl_context()  # slow to make

    async def ask(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The text of the complete reply.

        It raises `ServerError` when it gives up, with the address and the cause: `SetupError` for a wrong key, account,
        address or model, and `NoAnswer` when attempts or patience have run out.
        """
        payload = {"model": self._model, "messages": list(messages), "temperature": 0, "max_tokens": self._max_tokens}
        retrying = AsyncRetrying(**self._server.retry_policy(ATTEMPTS, FIRST_PAUSE))
        try:
            async with self._slots:
                return await retrying(self._try, payload)
        except (ServerError, TransientError) as error:
            kind = NoAnswer if isinstance(error, TransientError) else type(error)
            verb = "refuses this run" if kind is SetupError else "failed"
            raise kind(f"The model at {self._server.public_url} {verb}: {error}") from None

    async def _try(self, payload: dict[str, Any]) -> str:
        response, _ = await self._endpoint.complete(payload, self._post)
        truncated = ServerError(f"its reply was truncated at {self._max_tokens} tokens ({self._settings}max_tokens)")
        if is_unfinished(response):
            raise truncated
        if response.status >= 300:
            raise ServerError(self._server.cause(response))
        try:
            choice = only_choice(json.loads(response.text))
            text = choice["message"].get("content") or ""
            if isinstance(text, list):
                text = "".join(block["text"] for block in text if block.get("type") == "text")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TransientError(self._server.shown(f"its answer is no chat completion: {response.text}")) from None
        if choice.get("finish_reason") == "length":  # "Score: 1" may be the start of "Score: 10"
            raise truncated
        return str(text)

    async def _post(self, payload: dict[str, Any]) -> Response:
        headers = {} if self._url.userinfo else {"Authorization": f"Bearer {self._api_key or 'EMPTY'}"}
        # Connections belong to one event loop, so each request has its own. The library's timeout starts again with
        # every byte that arrives.
        options: Any = {"verify": self._tls, "trust_env": may_use_proxy(self._url), "follow_redirects": True}
        async with httpx.AsyncClient(headers=headers, timeout=None, **options) as client:
            try:
                response = await asyncio.wait_for(client.post(self._url, json=payload), self._timeout)
            except asyncio.TimeoutError:
                raise TransientError(f"no answer in {self._timeout:g} s ({self._settings}timeout)") from None
            except httpx.HTTPError as error:
                raise TransientError(self._server.shown(f"{type(error).__name__}: {error}"), Trouble.OUTAGE) from None
            return Response(response.status_code, response.text, response.headers.get("Retry-After"))
