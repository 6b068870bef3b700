"""OpenAI-style and Anthropic servers, with the payloads that lm-eval builds for them."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lm_eval.api.model import LM
from tenacity import AsyncRetrying

from ragen_tasks.episode.transcript import Message, ToolSchema
from ragen_tasks.harness.backends.base import Backend, Call, Reply, author, families
from ragen_tasks.harness.backends.protocols import is_short, read_response, unreadable_call
from ragen_tasks.harness.backends.tool_calls import anthropic_keys, openai_keys
from ragen_tasks.harness.backends.transport import open_transport
from ragen_tasks.harness.secrecy import secrets
from ragen_tasks.remote.completions import (
    DROPPED,
    Endpoint,
    is_bad_call,
    is_filtered,
    is_overflow,
    is_unfinished,
    largest_token_count,
    neutral_sampling,
)
from ragen_tasks.remote.retries import Response, Server, SetupError, TransientError
from ragen_tasks.utils.seeds import derive_seed

FIRST_WAIT = 1.0  # seconds between the first two attempts, where the server names none
_SHORTEST_KEY = 16  # a shorter one could be a word of a reply

#: A model whose name holds one of these gets temperature 1 and no `stop` from lm-eval's `OpenAIChatCompletion`.
_REASONING_NAMES = ("o1", "o3", "o4", "5")

_endpoints: WeakKeyDictionary[LM, Endpoint] = WeakKeyDictionary()  # the tasks of a run share what is known of it


class ApiBackend(Backend):
    """One request a call, `num_concurrent` at a time."""

    entropy_method = "top-k lower bound"

    def __init__(self, lm: LM, gen_kwargs: Mapping[str, Any], max_context_tokens: int) -> None:
        super().__init__(lm, gen_kwargs, max_context_tokens)
        self._client = copy.copy(lm)
        self._client._batch_size = 1  # the prompts of one request would share its seed
        self._goes_by_name = author(lm, "_create_payload") == "OpenAIChatCompletion"
        self._keys = [key for key in secrets() if len(key) >= _SHORTEST_KEY]
        self._task_limit = max_context_tokens
        self.transport = open_transport(self._client)
        self._takes_seed = "AnthropicChat" not in families(lm)
        is_direct = self._takes_seed and author(lm, "model_call") == "TemplateAPI"
        server = Server(lm.base_url or "", map(str, lm.header.values()))
        endpoint = Endpoint(server, neutral_sampling(lm.base_url) if is_direct else None)
        self._endpoint = _endpoints.setdefault(lm, endpoint)
        self._server = self._endpoint.server
        # Given no stops, lm-eval sends [] or [null], which servers may refuse. These are its defaults.
        self.kwargs["until"] = self.kwargs["until"] or ["<|endoftext|>" if self._takes_seed else "\n\nHuman:"]

    def identity(self) -> dict[str, Any]:
        return {"class": type(self.lm).__name__, "url": self.lm.base_url, "model": self.lm.model, "seed": self.lm._seed}

    def temperature(self) -> float:
        # Only the payload shows what a subclass makes of it.
        prompt = [{"role": "user", "content": "."}] if self.prompt_format == "messages" else "."
        return self._payload(prompt, self.kwargs).get("temperature", super().temperature())

    def advice(self) -> list[str]:
        return ["Requests go one at a time; add num_concurrent=32 to --model_args."] if self.concurrency == 1 else []

    @property
    def concurrency(self) -> int:
        """How many requests may be in flight."""
        return max(self.lm._concurrent, 1)

    def from_cache(self, reply: Reply) -> Reply | None:
        """A stored reply, if it stands. Release 0.1.0 recorded nothing as imposed, and kept what a server cut early."""
        if reply.imposed is not None:
            return reply
        if reply.cut and reply.reply_tokens and is_short(reply.reply_tokens, self.max_tokens):
            return None
        if self._goes_by_name and any(part in self.lm.model for part in _REASONING_NAMES):
            temperature = {} if self.kwargs["temperature"] == 1 else {"temperature": "set to 1"}
            return reply._replace(imposed={**temperature, "stop": DROPPED})
        return reply

    async def ask(self, call: Call) -> Reply:
        """Try `max_retries` times. A busy server is waited for without counting, up to `timeout` seconds in all."""
        policy = self._server.retry_policy(self.lm.max_retries, FIRST_WAIT, busy_patience=self.lm.timeout)
        try:
            return await AsyncRetrying(**policy)(self._try, call)
        except TransientError as error:
            return Reply(failure=str(error))
        except SetupError as error:
            raise SetupError(f"The server refuses this run: {error} Check the key, base_url and model.") from None

    async def ask_once(self, call: Call) -> Reply | None:
        """For a check, which a server that does not answer passes."""
        try:
            reply = await self._try(call)
        except (TransientError, SetupError):
            return None
        return None if reply.failure or reply.overflow else reply

    async def drops_tools(self, call: Call) -> bool:
        """Whether the server counts as many tokens without the call's tools as with them."""
        given, bare = await self.ask_once(call), await self.ask_once(call._replace(tools=()))
        return bool(given and bare and given.prompt_tokens and given.prompt_tokens == bare.prompt_tokens)

    def _payload(self, message: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        lm, eos = copy.copy(self._client), self._client.eos_string
        if self._goes_by_name:  # only the server's answer may decide what a model is sent
            lm.model = ""
        payload = lm._create_payload(message, generate=True, gen_kwargs=copy.deepcopy(kwargs), eos=eos)
        return {**payload, "model": payload["model"] or self.lm.model} if self._goes_by_name else payload

    async def _try(self, call: Call) -> Reply:
        lm = self._client
        seed = {"seed": derive_seed(lm._seed, call.seed)} if self._takes_seed else {}
        prompt = call.prompt_ids if lm.tokenized_requests and call.prompt_ids else call.prompt
        payload = self._payload(lm.create_message([prompt]), {**self.kwargs, **seed})
        if self.prompt_format == "messages":
            payload |= self._tool_keys(lm.create_message([prompt]), call.tools)
        response, imposed = await self._endpoint.complete(payload, partial(self.transport.send, prompt))
        if is_bad_call(response) or is_filtered(response):
            return Reply(unreadable_call(response.text) if is_bad_call(response) else "", cut=False, imposed=imposed)
        if is_overflow(response):
            # Where the server names no number, ours is an estimate, so it gets the benefit of the doubt.
            size = len(call.prompt_ids or ()) or len(response.sent.encode(errors="replace")) // 2
            count = largest_token_count(response) or size + self.max_tokens
            return self._overflow(count >= self._task_limit, self._server.cause(response))
        if response.status >= 400 and not is_unfinished(response):
            return Reply(failure=self._server.cause(response))

        reply = Reply(cut=True) if is_unfinished(response) else self._read(response)
        prompt_tokens = len(call.prompt_ids) if call.prompt_ids else reply.prompt_tokens
        if reply.overflow:
            words = f"it truncated a reply at {reply.reply_tokens} of {self.max_tokens} tokens"
            return self._overflow((prompt_tokens or 0) + self.max_tokens > self._task_limit, words)
        if "stop" in imposed and self.prompt_format == "plain":  # the model may have gone on as the user
            reply = reply._replace(text=reply.text.partition(self.kwargs["until"][0])[0])
        if reply.reply_tokens is None and (ids := self._encode(reply.text)) is not None:
            reply = reply._replace(reply_tokens=len(ids))
        text = self._whole_reply(call, reply.text, reply.cut)
        for key in self._keys:  # a server may echo them
            text = text.replace(key, "***")
        return reply._replace(text=text, prompt_tokens=prompt_tokens, imposed=imposed)

    def _tool_keys(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> dict[str, Any]:
        """lm-eval's payloads have no place for native calls."""
        if not tools and not any("tool_calls" in message for message in messages):
            return {}
        return (anthropic_keys if "AnthropicChat" in families(self.lm) else openai_keys)(messages, tools)

    def _read(self, response: Response) -> Reply:
        try:
            return read_response(json.loads(response.text), self.max_tokens)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            fault = "is not JSON" if isinstance(error, json.JSONDecodeError) else "holds no reply"
            raise TransientError(self._server.shown(f"the response {fault}: {response.text}")) from None

    @staticmethod
    def _overflow(is_past_the_tasks_limit: bool, words: str) -> Reply:
        return Reply(overflow=True, server_context=None if is_past_the_tasks_limit else words)
