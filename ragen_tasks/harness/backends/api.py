"""OpenAI-style and Anthropic servers, with the payloads that lm-eval builds for them."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from lm_eval.api.model import LM
from tenacity import AsyncRetrying

from ragen_tasks.errors import ServerError
from ragen_tasks.harness.backends.base import Backend, Call, Reply, families
from ragen_tasks.harness.backends.protocols import OVERFLOW, read_response
from ragen_tasks.harness.backends.transport import open_transport
from ragen_tasks.utils.remote import Server, TransientError, Trouble
from ragen_tasks.utils.seeds import derive_seed

FIRST_WAIT = 1.0  # seconds between the first two attempts, where the server names none

_BUSY = (429, 529)
_WRONG_SETUP = (401, 403, 404, 405)
_NO_QUOTA = "insufficient_quota"


class ApiBackend(Backend):
    """One request a call, `num_concurrent` at a time."""

    entropy_method = "top-k lower bound"

    def __init__(self, lm: LM, gen_kwargs: Mapping[str, Any], max_context_tokens: int) -> None:
        super().__init__(lm, gen_kwargs, max_context_tokens)
        self._client = copy.copy(lm)
        self._client._batch_size = 1  # the prompts of one request would share its seed
        self.transport = open_transport(self._client)
        self._takes_seed = "AnthropicChat" not in families(lm)
        # Given no stops, lm-eval sends [] or [null], which servers may refuse. These are its defaults.
        self.kwargs["until"] = self.kwargs["until"] or ["<|endoftext|>" if self._takes_seed else "\n\nHuman:"]

    def identity(self) -> dict[str, Any]:
        return {"class": type(self.lm).__name__, "url": self.lm.base_url, "model": self.lm.model, "seed": self.lm._seed}

    def temperature(self) -> float:
        # Only the payload shows it: lm-eval sets 1 for every name that looks like one of OpenAI's reasoning models.
        prompt = [{"role": "user", "content": "."}] if self.prompt_format == "messages" else "."
        payload = self.lm._create_payload(prompt, generate=True, gen_kwargs=copy.deepcopy(self.kwargs))
        return payload.get("temperature", super().temperature())

    def advice(self) -> list[str]:
        advice = []
        if self.temperature() != super().temperature():
            advice.append(
                f"This backend takes {self.lm.model!r} for an OpenAI reasoning model, and samples at temperature "
                f"{self.temperature()}, not {super().temperature()}. If it is none, use --model local-chat-completions."
            )
        if self.lm._concurrent <= 1:
            advice.append("Requests go one at a time; add num_concurrent=32 to --model_args.")
        return advice

    @property
    def concurrency(self) -> int:
        """How many requests may be in flight."""
        return max(self.lm._concurrent, 1)

    async def ask(self, call: Call) -> Reply:
        """Try `max_retries` times. A busy server is waited for without counting, up to `timeout` seconds in all."""
        try:
            return await AsyncRetrying(
                **Server(self.lm.base_url).retry_policy(self.lm.max_retries, FIRST_WAIT, self.lm.timeout)
            )(self._try, call)
        except TransientError as error:
            return Reply(failure=str(error))

    async def _try(self, call: Call) -> Reply:
        lm = self._client
        seed = {"seed": derive_seed(lm._seed, call.seed)} if self._takes_seed else {}
        prompt = call.prompt_ids if lm.tokenized_requests and call.prompt_ids else call.prompt
        kwargs = {**copy.deepcopy(self.kwargs), **seed}
        payload = lm._create_payload(lm.create_message([prompt]), generate=True, gen_kwargs=kwargs, eos=lm.eos_string)
        response = await self.transport.send(prompt, payload)
        if response.status >= 400:
            return self._refused(response.status, response.text, response.retry_after or "")
        try:
            body = json.loads(response.text)
        except ValueError:
            raise TransientError(self._shown(f"the response is not JSON: {response.text}")) from None
        try:
            reply = read_response(body)
        except (LookupError, TypeError, AttributeError, ValueError):
            cause = self._shown(f"the response holds no reply: {response.text}")
            raise (_wrong_setup(cause) if _NO_QUOTA in cause else TransientError(cause)) from None
        if reply.reply_tokens is None and (ids := self._encode(reply.text)) is not None:
            reply = reply._replace(reply_tokens=len(ids))
        prompt_tokens = len(call.prompt_ids) if call.prompt_ids else reply.prompt_tokens
        return reply._replace(text=self._whole_reply(call, reply.text, reply.cut), prompt_tokens=prompt_tokens)

    def _refused(self, status: int, text: str, retry_after: str = "") -> Reply:
        """The reply that stands for an HTTP error, if neither another attempt nor the end of the run is due."""
        cause, busy = self._shown(f"HTTP {status}: {text}"), status in _BUSY
        if status in _WRONG_SETUP or _NO_QUOTA in cause:
            raise _wrong_setup(cause)
        if not busy and OVERFLOW.search(cause):
            return Reply(overflow=True)
        if 400 <= status < 500 and status not in (408, 409, *_BUSY):
            return Reply(failure=cause)
        raise TransientError(
            cause,
            Trouble.BUSY if busy else Trouble.ERROR,
            float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else None,
        )

    def _shown(self, text: str) -> str:
        """The start of a server's message, on one line and without our keys."""
        for value in self.lm.header.values():
            if len(secret := str(value).removeprefix("Bearer ")) >= 8:
                text = text.replace(secret, "***")
        return " ".join(text.split())[:300]


def _wrong_setup(cause: str) -> ServerError:
    return ServerError(f"The server refuses this run: {cause} Check the key, base_url and model.")
