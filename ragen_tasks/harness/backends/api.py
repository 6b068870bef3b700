"""OpenAI-style and Anthropic servers, with the payloads that lm-eval builds for them."""

import copy
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import requests
from lm_eval.api.model import LM
from yarl import URL

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.episode.encoding import with_prefill
from ragen_tasks.episode.examples import ANY_PROMPT
from ragen_tasks.episode.transcript import Message, map_texts
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.harness.backends.base import FOR_PREFILL, Backend, Call, Reply, author, families
from ragen_tasks.harness.backends.dialects import ANTHROPIC, CHAT, RESPONSES, count, unreadable_call
from ragen_tasks.harness.secrecy import secrets
from ragen_tasks.migrations.call_caches import current_reply
from ragen_tasks.remote.completions import (
    Endpoint,
    is_bad_call,
    is_filtered,
    is_overflow,
    is_unfinished,
    largest_token_count,
    neutral_sampling,
)
from ragen_tasks.remote.retries import Response, Server, SetupError, TransientError
from ragen_tasks.remote.transport import Transport
from ragen_tasks.results.marks import count_slack
from ragen_tasks.utils.seeds import derive_seed
from ragen_tasks.utils.threads import Worker, run_blocking

FIRST_WAIT = 1.0  # seconds between the first two attempts, where the server names none
_SHORTEST_KEY = 16  # a shorter one could be a word of a reply
#: How vLLM, SGLang and llama.cpp are asked to continue the last message.
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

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
        self._url, self._has_own_client = URL(lm.base_url or ""), author(lm, "model_call") != "TemplateAPI"
        verify = lm.verify_certificate and (lm.ca_cert_path or True)
        self._transport = Transport(lm.timeout, "timeout in --model_args", lm.header, verify)
        is_anthropic = "AnthropicChat" in families(lm)
        self._dialect = ANTHROPIC if is_anthropic else RESPONSES if self._url.name == "responses" else CHAT
        if self._dialect is RESPONSES and self.prompt_format != "messages":
            raise InputError("A Responses API takes messages. Use --model local-chat-completions.")
        self.takes_options = self.prompt_format == "messages" and not is_anthropic
        sampling = {} if is_anthropic or self._has_own_client else neutral_sampling(lm.base_url)
        server = Server(lm.base_url or "", map(str, lm.header.values()))
        self._endpoint = _endpoints.setdefault(lm, Endpoint(server, {**sampling, **self._dialect.defaults}))
        self._server = self._endpoint.server
        # Given no stops, lm-eval sends [] or [null], which servers may refuse. These are its defaults.
        self.kwargs["until"] = self.kwargs["until"] or ["\n\nHuman:" if is_anthropic else "<|endoftext|>"]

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
        """A stored reply, if it stands."""
        name = self.lm.model if self._goes_by_name else ""
        return current_reply(reply, self.max_tokens, self.kwargs["temperature"], name)

    async def ask(self, call: Call) -> Reply:
        """Try `max_retries` times. A busy server is waited for without counting, up to `timeout` seconds in all."""
        try:
            attempt = partial(self._try, call)
            return await self._server.patiently(attempt, self.lm.max_retries, FIRST_WAIT, self.lm.timeout)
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
        if self.prompt_format != "messages":  # then the prompt holds them
            return False
        given, bare = await self.ask_once(call), await self.ask_once(call._replace(tools=()))
        return bool(given and bare and given.prompt_tokens and given.prompt_tokens == bare.prompt_tokens)

    def check_prefill(self) -> None:
        """Some servers close the last message and open another. A prefill of one letter then adds several tokens."""
        if self.prompt_format != "messages":
            return super().check_prefill()
        added = self._tokens_added(with_prefill([ANY_PROMPT], "A"))
        if added is None or not 0 < added <= 2:
            raise InputError(f"`prefill` needs a server that continues a reply, and this one does not. {FOR_PREFILL}")

    def count_examples(self, examples: Sequence[Message]) -> int:
        counted = examples and not self._tokenizes and self._tokens_added([*examples, ANY_PROMPT])
        return counted or super().count_examples(examples)

    def _tokens_added(self, messages: Sequence[Message]) -> int | None:
        """The server's count of a context, less that of `ANY_PROMPT` alone. None if it refuses or does not count."""
        bare = run_blocking(self.ask(self.call([ANY_PROMPT], 0)))
        if bare.failure:
            raise ServerError(f"The server does not answer: {bare.failure}")
        with suppress(SetupError):
            given = run_blocking(self.ask(self.call(messages, 0)))
            if given.prompt_tokens and bare.prompt_tokens:
                return given.prompt_tokens - bare.prompt_tokens
        return None

    def _payload(self, message: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        lm, eos = copy.copy(self._client), self._client.eos_string
        if self._goes_by_name:  # only the server's answer may decide what a model is sent
            lm.model = ""
        payload = lm._create_payload(message, generate=True, gen_kwargs=copy.deepcopy(kwargs), eos=eos)
        return {**payload, "model": payload["model"] or self.lm.model} if self._goes_by_name else payload

    async def _try(self, call: Call) -> Reply:
        lm = self._client
        seed = {} if self._dialect is ANTHROPIC else {"seed": derive_seed(lm._seed, call.seed)}
        prompt = call.prompt_ids if lm.tokenized_requests and call.prompt_ids else call.prompt
        payload = self._payload(message := lm.create_message([prompt]), {**self.kwargs, **seed})
        if self.prompt_format == "messages":
            has_more = any(own.keys() & {"tool_calls", "native", "name", "prefix"} for own in message)
            is_plain = not (
                call.tools or call.options or has_more or any(own["role"] == "system" for own in message[1:])
            )
            # lm-eval's own payload serves a plain conversation, and a subclass may have shaped it.
            if self._dialect is RESPONSES or not is_plain:
                payload = self._dialect.write(payload, message, call.tools, call.options or {})
            if call.prefill and self._dialect is CHAT:
                payload |= _CONTINUE
        elif call.tools:  # vLLM would strip the special tokens that open a call
            payload = {"skip_special_tokens": False, "spaces_between_special_tokens": False, **payload}
        response, imposed = await self._endpoint.complete(payload, partial(self._send, prompt))
        if is_bad_call(response) or is_filtered(response):
            return Reply(unreadable_call(response.text) if is_bad_call(response) else "", cut=False, imposed=imposed)
        if is_overflow(response):
            # Where the server names no number, ours is an estimate, so it gets the benefit of the doubt.
            size = len(call.prompt_ids or ()) or len(response.sent.encode(errors="replace")) // 2
            tokens = largest_token_count(response) or size + self.max_tokens
            return self._overflow(tokens - self.example_tokens >= self._task_limit, self._server.cause(response))
        if response.status >= 400 and not is_unfinished(response):
            return Reply(failure=self._server.cause(response))

        reply = Reply(cut=True) if is_unfinished(response) else self._read(response)
        prompt_tokens = len(call.prompt_ids) if call.prompt_ids else reply.prompt_tokens
        if reply.overflow:
            words = f"it truncated a reply at {reply.reply_tokens} of {self.max_tokens} tokens"
            needed = (prompt_tokens or 0) - self.example_tokens + self.max_tokens
            return self._overflow(needed > self._task_limit, words)
        if "stop" in imposed and self.prompt_format == "plain":  # the model may have gone on as the user
            reply = reply._replace(text=reply.text.partition(self.kwargs["until"][0])[0])
        if reply.reply_tokens is None and (ids := self._encode(reply.text)) is not None:
            reply = reply._replace(reply_tokens=len(ids))
        echoed = call.prefill if self.prompt_format == "messages" else ""  # as llama.cpp does
        text = self._whole_reply(call, reply.text.removeprefix(echoed), reply.cut)
        native = reply.native if call.tools else None
        if self._keys or "\\ud" in response.text.lower():
            text, native = map_texts([text, native], self._storable)
        return reply._replace(text=text, native=native, prompt_tokens=prompt_tokens, imposed=imposed)

    def _storable(self, text: str) -> str:
        """A server may echo a key, and JSON can spell a lone surrogate."""
        for key in self._keys:
            text = text.replace(key, "***")
        return valid_unicode(text)

    async def _send(self, prompt: Any, payload: dict[str, Any]) -> Response:
        if self._has_own_client:
            return await self._transport.in_time(self._send_by_own_client(prompt, payload))
        return await self._transport.send(self._url, payload)

    async def _send_by_own_client(self, prompt: Any, payload: dict[str, Any]) -> Response:
        """For a model with a `model_call` of its own, such as `litellm`. That blocks, so each call gets a thread."""
        client, worker = copy.copy(self._client), Worker()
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

    def _read(self, response: Response) -> Reply:
        """A reply that the server truncated short of `max_tokens` is an overflow."""
        try:
            reply = self._dialect.read(body := json.loads(response.text))
            total = count((body.get("usage") or {}).get("total_tokens"))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            fault = "is not JSON" if isinstance(error, json.JSONDecodeError) else "holds no reply"
            raise TransientError(self._server.shown(f"the response {fault}: {response.text}")) from None
        # Gemini's hidden reasoning counts towards the limit, and shows only in the total.
        generated = max(reply.reply_tokens or 0, total - reply.prompt_tokens if total and reply.prompt_tokens else 0)
        is_counted = generated or (reply.reply_tokens == 0 and reply.prompt_tokens and not reply.text)
        is_short = bool(reply.cut and is_counted) and generated < self.max_tokens - count_slack(self.max_tokens)
        return reply._replace(overflow=is_short, model=body["model"] if isinstance(body.get("model"), str) else None)

    @staticmethod
    def _overflow(is_past_the_tasks_limit: bool, words: str) -> Reply:
        return Reply(overflow=True, server_context=None if is_past_the_tasks_limit else words)
