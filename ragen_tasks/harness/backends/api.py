"""OpenAI-style and Anthropic servers, through lm-eval's own `model_call`."""

import copy
import json
import random
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from itertools import islice
from typing import Any

import requests
from lm_eval.api.model import LM

from ragen_tasks.errors import ServerError
from ragen_tasks.harness.backends.base import Backend, Call, Replies, Reply, families
from ragen_tasks.harness.backends.protocols import OVERFLOW, read_response
from ragen_tasks.utils.seeds import derive_seed

FIRST_WAIT, LONGEST_WAIT = 1.0, 30.0  # seconds between tries, where the server names none

_BUSY = (429, 529)
_WRONG_SETUP = (401, 403, 404, 405)


class _Fault(Exception):
    """One try that gave no reply."""

    def __init__(self, cause: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(cause)
        self.status = status
        self.wait = float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else None


class ApiBackend(Backend):
    """One request a call, `num_concurrent` at a time."""

    entropy_method = "top-k lower bound"

    def __init__(self, lm: LM, gen_kwargs: Mapping[str, Any], max_context_tokens: int) -> None:
        super().__init__(lm, gen_kwargs, max_context_tokens)
        self._client = copy.copy(lm)
        self._client._batch_size = 1  # the prompts of one request would share its seed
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

    def generate(self, calls: Sequence[Call]) -> Replies:
        """A call leaves only when an earlier reply has been taken, so a kill loses none but those in flight."""
        width, waiting = max(self.lm._concurrent, 1), enumerate(calls)
        given_up, pool = threading.Event(), futures.ThreadPoolExecutor(width)
        flying: dict[futures.Future[Reply], int] = {}
        try:
            while True:
                for index, call in islice(waiting, width - len(flying)):
                    flying[pool.submit(self._ask, call, given_up)] = index
                if not flying:
                    return
                for future in futures.wait(flying, return_when=futures.FIRST_COMPLETED).done:
                    yield flying.pop(future), future.result()
        finally:
            given_up.set()
            pool.shutdown(wait=False)

    def _ask(self, call: Call, given_up: threading.Event) -> Reply:
        """Try `max_retries` times. A busy server is waited for without counting, up to `timeout` seconds in all."""
        tries, waited, backoff = 0, 0.0, FIRST_WAIT
        while True:
            try:
                return self._try(call)
            except _Fault as fault:
                cause, status = self._without_secrets(str(fault))[:300], fault.status
                wait = backoff * random.uniform(1, 1.5) if fault.wait is None else fault.wait
            if status in _WRONG_SETUP or "insufficient_quota" in cause:
                raise ServerError(f"The server refuses this run: {cause} Check the key, base_url and model.")
            busy = status in _BUSY
            if not busy and status is not None and OVERFLOW.search(cause):
                return Reply(overflow=True)
            hopeless = status is not None and 400 <= status < 500 and status not in (408, 409, *_BUSY)
            tries, waited, backoff = tries + (not busy), waited + max(wait, 0.1), min(2 * backoff, LONGEST_WAIT)
            if hopeless or (waited > self.lm.timeout if busy else tries >= self.lm.max_retries):
                return Reply(failure=cause)
            if given_up.wait(min(wait, self.lm.timeout)):
                return Reply(failure=cause)

    def _try(self, call: Call) -> Reply:
        seed = {"seed": derive_seed(self.lm._seed, call.seed)} if self._takes_seed else {}
        prompt = call.prompt_ids if self.lm.tokenized_requests and call.prompt_ids else call.prompt
        try:
            body = self._client.model_call([prompt], generate=True, gen_kwargs={**self.kwargs, **seed})
        except requests.HTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            raise _Fault(f"HTTP {status}: {error.response.text}", status, headers.get("Retry-After", "")) from None
        except requests.JSONDecodeError as error:
            raise _Fault(f"the response is not JSON: {error.doc}") from None
        except requests.RequestException as error:  # its text holds the address, which may be private
            raise _Fault(f"no response ({type(error).__name__})") from None
        except Exception as error:  # a client library's own, as under `litellm`
            if not isinstance(code := getattr(error, "status_code", None), int):
                raise
            raise _Fault(f"HTTP {code}: {error}", code) from None
        try:
            reply = read_response(body)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise _Fault(f"the response holds no reply: {json.dumps(body, default=str)}") from None
        if reply.reply_tokens is None and (ids := self._encode(reply.text)) is not None:
            reply = reply._replace(reply_tokens=len(ids))
        prompt_tokens = len(call.prompt_ids) if call.prompt_ids else reply.prompt_tokens
        return reply._replace(text=self._whole_reply(call, reply.text, reply.cut), prompt_tokens=prompt_tokens)

    def _without_secrets(self, text: str) -> str:
        for value in self.lm.header.values():
            if len(secret := str(value).removeprefix("Bearer ")) >= 8:
                text = text.replace(secret, "***")
        return " ".join(text.split())
