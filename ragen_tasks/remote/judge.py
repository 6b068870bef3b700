"""A client for a judge: a model behind an OpenAI-compatible API."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from yarl import URL

from ragen_tasks.errors import ServerError
from ragen_tasks.remote.completions import Endpoint, is_unfinished, neutral_sampling, only_choice, text_of
from ragen_tasks.remote.retries import Server, SetupError, TransientError
from ragen_tasks.remote.transport import Transport
from ragen_tasks.settings.keys import Settings, Trait, key
from ragen_tasks.utils.secrets import variables_in, with_variables
from ragen_tasks.utils.threads import Slots

ATTEMPTS = 3
FIRST_PAUSE = 1.0  # seconds; each later one is twice as long


class JudgeSettings(Settings):
    """Which model judges. The API key is read from JUDGE_API_KEY, and from none of OpenAI's variables."""

    url: str = key("Of an OpenAI-compatible API, such as http://localhost:8000/v1", Trait.SECRET, pattern=r"^https?://")
    model: str = key("The name that the server knows")
    timeout: PositiveFloat = key("Seconds for each attempt", Trait.OPERATIONAL, default=60)
    max_tokens: PositiveInt = key("Of a reply", default=1024)
    concurrency: PositiveInt = key("How many requests a process has in flight", Trait.OPERATIONAL, default=16)


class NoAnswer(ServerError):
    """The server kept failing, as against refusing one request or truncating its reply."""


class JudgeClient:
    """Asks for greedy replies, from any event loop. Messages put `section` before the names of its settings."""

    def __init__(self, settings: JudgeSettings, section: str = "judge.") -> None:
        base = URL(with_variables(settings.url))
        path = base.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        url, api_key = base.with_path(path, keep_query=True), os.environ.get("JUDGE_API_KEY", "").strip()
        self._settings, self._section = settings, section
        self._server = Server(str(url), [api_key, *variables_in(settings.url)])
        self._endpoint = Endpoint(self._server, neutral_sampling(str(url)))
        transport = Transport(settings.timeout, f"{section}timeout", {"Authorization": f"Bearer {api_key or 'EMPTY'}"})
        self._post, self._slots = partial(transport.send, url), Slots(settings.concurrency)

    async def ask(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The text of the complete reply.

        It raises `ServerError` when it gives up, with the address and the cause: `SetupError` for a wrong key, account,
        address or model, and `NoAnswer` when attempts or patience have run out.
        """
        payload = {
            "messages": list(messages),
            "temperature": 0,
            **self._settings.model_dump(include={"model", "max_tokens"}),
        }
        try:
            async with self._slots:
                return await self._server.patiently(partial(self._try, payload), ATTEMPTS, FIRST_PAUSE)
        except (ServerError, TransientError) as error:
            kind = NoAnswer if isinstance(error, TransientError) else type(error)
            verb = "refuses this run" if kind is SetupError else "failed"
            raise kind(f"The model at {self._server.public_url} {verb}: {error}") from None

    async def _try(self, payload: dict[str, Any]) -> str:
        response, _ = await self._endpoint.complete(payload, self._post)
        truncated = ServerError(
            f"its reply was truncated at {payload['max_tokens']} tokens ({self._section}max_tokens)"
        )
        if is_unfinished(response):
            raise truncated
        if response.status >= 300:
            raise ServerError(self._server.cause(response))
        try:
            choice = only_choice(json.loads(response.text))
            text = text_of(choice["message"].get("content"))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TransientError(self._server.shown(f"its answer is no chat completion: {response.text}")) from None
        if choice.get("finish_reason") == "length":  # "Score: 1" may be the start of "Score: 10"
            raise truncated
        return text
