"""Any lm-eval model, through `generate_until`."""

import copy
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook

from ragen_tasks.episode import Message, Reply
from ragen_tasks.episode.chat.decoding import ReplyDecoder
from ragen_tasks.episode.encoding import (
    PLAIN_STOP,
    Prompt,
    encode_prompt,
    first_tokens,
    plain_prompt,
    prefill_after,
    without_prefill,
)
from ragen_tasks.episode.examples import example_tokens
from ragen_tasks.episode.transcript import ToolSchema
from ragen_tasks.errors import InputError
from ragen_tasks.harness.settings import LENGTH_ALIASES

T = TypeVar("T")
PromptFormat = Literal["messages", "chat_template", "plain"]

SAVE_EVERY = 256  # calls, where a backend gives nothing back until it has done all that it was given
FOR_PREFILL = "Remove it, or use hf, vllm, or local-completions with base_url=http://HOST:PORT/v1/completions."


class Call(NamedTuple):
    prompt: Any  # text, or lm-eval's wrapper for a list of messages
    prompt_ids: list[int] | None  # where the backend has a tokenizer
    seed: int
    tools: Sequence[ToolSchema] = ()  # a chat API gets them beside the prompt, which elsewhere holds them
    stops: Sequence[str] = ()  # of a running text: sampling may end after any, which stays in the reply
    options: Mapping[str, Any] = {}  # see `Prompt.options`
    prefill: str = ""  # see `Prompt.prefill`


Replies = Generator[tuple[int, Reply], None, None]  # each with the index of its call, as soon as it is there


def families(lm: LM) -> set[str]:
    """The names of the model's classes. Importing a backend to ask `isinstance` would import torch or vLLM."""
    return {family.__name__ for family in type(lm).__mro__}


def author(lm: LM, method: str) -> str | None:
    """The name of the class whose `method` the model has."""
    return next((family.__name__ for family in type(lm).__mro__ if method in vars(family)), None)


def from_all_ranks(lm: LM, value: T) -> list[T]:
    """Every rank's value. All ranks must call this together."""
    if lm.world_size == 1:
        return [value]
    return [lm.gather_object(value, dst=rank) for rank in range(lm.world_size)][lm.rank]


class Backend:
    """An lm-eval model that takes conversations, with or without --apply_chat_template."""

    #: How `Reply.entropy` is found.
    entropy_method: str | None = None
    #: Whether replies come with their ids, from a torch model at hand.
    differentiable = False

    def __init__(self, lm: LM, gen_kwargs: Mapping[str, Any], max_context_tokens: int) -> None:
        self.lm = lm
        self.prompt_format = self._prompt_format()
        self._tokenizes = getattr(lm, "tokenizer", None) is not None and self.prompt_format != "messages"
        # Past its `max_length`, a backend would silently cut the prompt.
        self._own_limit = (getattr(lm, "max_length", None) if self._tokenizes else None) or sys.maxsize
        self._task_limit, self.example_tokens = max_context_tokens, 0
        self._has_stock_template = hasattr(getattr(lm, "tokenizer", None), "chat_template") and (
            author(lm, "apply_chat_template") in ("HFLM", "VLLM", "TemplateAPI")
        )
        self.max_tokens: int = gen_kwargs["max_gen_toks"]
        self._continues_text = False

        self.kwargs = {key: value for key, value in gen_kwargs.items() if key not in LENGTH_ALIASES}
        self.kwargs["until"] = [PLAIN_STOP] if self.prompt_format == "plain" else []
        if "HFLM" in families(lm):
            # Otherwise transformers' top-k of 50 and the checkpoint's generation config would shape the samples.
            unshaped = {"top_k": 0, "top_p": 1.0} if self.kwargs["do_sample"] else {}
            self.kwargs = {"repetition_penalty": 1.0, **unshaped, **self.kwargs}
        tokenizer = lm.tokenizer if self._tokenizes else None
        self._decoder = ReplyDecoder(tokenizer, self._template_kwargs(), getattr(lm, "think_end_token", None))

    @property
    def context_limit(self) -> int:
        """The tokens that a context and its reply may have, beside the examples."""
        return min(self._task_limit, self._own_limit - self.example_tokens)

    def count_examples(self, examples: Sequence[Message]) -> int:
        """How many tokens they add to a context."""
        return example_tokens(examples, self.encode)

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        """See `Policy.encode`."""
        call = self.call(messages, 0, tools)
        return Prompt(messages, call.prompt, call.prompt_ids, tools, prefill=call.prefill)

    def _prompt_format(self) -> PromptFormat:
        lm = self.lm
        if families(lm) & {"LocalChatCompletion", "AnthropicChat"}:
            return "messages"
        tokenizer: Any = getattr(lm, "tokenizer", None)
        if hasattr(tokenizer, "chat_template"):
            return "chat_template" if tokenizer.chat_template else "plain"
        if "LocalCompletionsAPI" in families(lm) or type(lm).apply_chat_template is LM.apply_chat_template:
            return "plain"
        return "chat_template"

    def continue_text(self, format_name: str) -> None:
        """Have replies continue one running text, or raise `InputError` if this backend cannot."""
        needs = f"Under `format: {format_name}` the model continues its own unfinished turn"
        if self.prompt_format == "messages":
            raise InputError(
                f"{needs}, and a chat API starts a new turn for every reply. Use hf, vllm or, for the same server, "
                "local-completions with base_url=http://HOST:PORT/v1/completions. Or set `format: tags`."
            )
        if not (self._tokenizes and self._has_stock_template):
            raise InputError(
                f"{needs}, which takes its tokenizer and chat template. Use hf, vllm, or local-completions with "
                "tokenizer_backend=huggingface and tokenizer=NAME in --model_args."
            )
        if self._decoder.think_end:
            raise InputError(f"{needs}, and think_end_token would remove part of that. Leave it out of --model_args.")
        self._continues_text = True
        if self.prompt_format == "plain":  # there is no next user message
            self.kwargs["until"] = [stop for stop in [self.lm.tokenizer.eos_token] if stop]

    def check_prefill(self) -> None:
        """Raise `InputError` if the model cannot be made to continue a reply."""
        if self.prompt_format == "messages":
            raise InputError(f"`prefill` cannot start the replies of {type(self.lm).__name__}. {FOR_PREFILL}")
        if self._decoder.think_end:
            raise InputError("think_end_token would remove `prefill` from the reply. Leave one of them out.")

    def first_tokens(self, text: str, count: int) -> str:
        """See `Policy.first_tokens`."""
        return first_tokens(text, count, self.lm.tokenizer)

    def identity(self) -> dict[str, Any]:
        """What tells this model from another in a cache."""
        names = {key: value for key, value in vars(self.lm).items() if isinstance(value, str)}
        return {"class": type(self.lm).__name__, **names}

    def advice(self) -> list[str]:
        """What the user should know of this backend's settings."""
        return []

    def temperature(self) -> float:
        """The one that is really used."""
        return self.kwargs["temperature"]

    @property
    def samples_by_batch(self) -> bool:
        """Whether a sample depends on the other calls of its batch, which share a random generator."""
        return "HFLM" in families(self.lm) and bool(self.kwargs["do_sample"])

    def call(self, messages: Sequence[Message], seed: int, tools: Sequence[ToolSchema] = ()) -> Call:
        """The call for a context. It is encoded as in training, unless the backend has a way of its own."""
        lm = self.lm
        if self._tokenizes and self._has_stock_template:
            add_bos = getattr(lm, "add_bos_token", None)
            encoded = encode_prompt(messages, lm.tokenizer, self._template_kwargs(), add_bos, tools)
            return Call(encoded.text, encoded.ids, seed, tools, prefill=encoded.prefill)
        if tools and self.prompt_format != "messages":
            raise InputError(
                f"Native tool calls need a chat API or the model's own chat template, and {type(lm).__name__} offers "
                "neither here. Use hf, vllm or local-chat-completions, or set `format: tags`."
            )
        complete, prefill = without_prefill(messages)
        if self.prompt_format == "messages":
            return Call(lm.apply_chat_template(list(messages)), None, seed, tools, prefill=prefill)
        prompt = plain_prompt(complete) if self.prompt_format == "plain" else lm.apply_chat_template(list(complete))
        if prefill:
            if not isinstance(prompt, str):
                raise InputError(f"`prefill` cannot start the replies of {type(lm).__name__}. {FOR_PREFILL}")
            prompt += (prefill := prefill_after(prompt, prefill))
        return Call(prompt, self._encode(prompt), seed, tools, prefill=prefill)

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        """See `Policy.as_history`."""
        return reply if self.prompt_format == "plain" else self._decoder.as_history(reply, needs_reasoning)

    def _template_kwargs(self) -> dict[str, Any]:
        """What --model_args asks of the chat template."""
        lm, kwargs = self.lm, dict(getattr(self.lm, "chat_template_args", None) or {})
        if "VLLM" in families(lm):
            # Some templates read None as false, and think only where the variable is not defined.
            thinking = {} if lm.enable_thinking is None else {"enable_thinking": lm.enable_thinking}
            return {"chat_template": lm.hf_chat_template, **thinking, **kwargs}
        return kwargs

    def _encode(self, text: str) -> list[int] | None:
        return self.lm.tok_encode(text) if self._tokenizes and hasattr(self.lm, "tok_encode") else None

    def decode(self, ids: list[int], tools: Sequence[ToolSchema] = ()) -> str:
        return self._decoder.verbatim(ids) if self._continues_text else self._decoder.decode(ids, tools)

    def overflows(self, prompt_tokens: int | None) -> bool:
        """Whether a prompt is known to leave no room for a whole reply."""
        return prompt_tokens is not None and prompt_tokens - self.example_tokens + self.max_tokens > self.context_limit

    def generate(self, calls: Sequence[Call]) -> Replies:
        """Every rank must call this equally often, if need be with no calls."""
        lm = copy.copy(self.lm)
        lm.cache_hook = CacheHook(None)  # its keys would not tell rollouts apart
        # Ranks may share weights or a batch-size probe, and then wait for each other, so all send equally many.
        padding = self.call([{"role": "user", "content": "."}], 0)
        padded = [*calls, *[padding] * (max(from_all_ranks(lm, len(calls))) - len(calls))]
        size = len(padded) if self.lm.cache_hook.dbdict is None else SAVE_EVERY
        for first in range(0, len(padded), size or 1):
            chunk = padded[first : first + size]
            texts = lm.generate_until([Instance("generate_until", {}, (c.prompt, dict(self.kwargs)), 0) for c in chunk])
            for index, (call, text) in enumerate(zip(chunk, texts, strict=True), start=first):
                if call is not padding:
                    yield index, self._from_text(call, text or "")

    def _from_text(self, call: Call, text: str) -> Reply:
        prompt_tokens = None if call.prompt_ids is None else len(call.prompt_ids)
        if self._decoder.think_end:  # the reasoning is gone, and its length with it
            return Reply(self._decoder.complete(None, text, False, call.tools) if call.tools else text, prompt_tokens)
        ids = self._encode(text)
        tokens, cut = (None, None) if ids is None else (len(ids), len(ids) >= self.max_tokens)
        return Reply(self._whole_reply(call, text, cut), prompt_tokens, tokens, cut)

    def _whole_reply(self, call: Call, text: str, cut: bool | None) -> str:
        if self._continues_text:
            return text
        prompt = call.prompt if isinstance(call.prompt, str) else None
        return self._decoder.complete(prompt, text, cut, call.tools, call.prefill)
