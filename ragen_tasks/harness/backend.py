"""One way to prompt and sample, over the differences between lm-eval's backends."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from ragen_tasks.episode import Message
from ragen_tasks.episode.replies import prefilled
from ragen_tasks.episode.text import PLAIN_STOP, plain_prompt
from ragen_tasks.harness.sampling import LENGTH_ALIASES
from ragen_tasks.seeds import derive_seed

Prompt = Any  # text, or lm-eval's wrapper for a list of messages
PromptFormat = Literal["messages", "chat_template", "plain"]

_TAKE_NO_SEED = {"AnthropicChat", "SGLANGGENERATEAPI"}  # subclasses of the OpenAI-style client with other protocols


class Backend:
    """An lm-eval model that takes conversations, with or without --apply_chat_template."""

    def __init__(self, lm: LM, gen_kwargs: Mapping[str, Any]) -> None:
        self._lm = lm
        # By name, since importing a backend to ask `isinstance` would import torch or vLLM.
        self._families = {family.__name__ for family in type(lm).__mro__}
        self.prompt_format = self._prompt_format()
        tokenizes = getattr(lm, "tokenizer", None) is not None and self.prompt_format != "messages"
        self._count_tokens = getattr(lm, "tok_encode", None) if tokenizes else None
        #: The length past which the backend would silently cut a prompt.
        self.max_length: int | None = getattr(lm, "max_length", None) if tokenizes else None

        self._kwargs = {key: value for key, value in gen_kwargs.items() if key not in LENGTH_ALIASES}
        if self.prompt_format == "plain":
            self._kwargs["until"] = [PLAIN_STOP]
        if "HFLM" in self._families:
            # Otherwise transformers' top-k of 50 and the checkpoint's generation config would shape the samples.
            unshaped = {"top_k": 0, "top_p": 1.0} if self._kwargs["do_sample"] else {}
            self._kwargs = {"repetition_penalty": 1.0, **unshaped, **self._kwargs}

    def _prompt_format(self) -> PromptFormat:
        lm = self._lm
        if self._families & {"LocalChatCompletion", "AnthropicChat"}:
            return "messages"
        tokenizer: Any = getattr(lm, "tokenizer", None)
        if hasattr(tokenizer, "chat_template"):
            return "chat_template" if tokenizer.chat_template else "plain"
        if "LocalCompletionsAPI" in self._families or type(lm).apply_chat_template is LM.apply_chat_template:
            return "plain"
        return "chat_template"

    def speed_advice(self) -> list[str]:
        """Defaults of the backend that make many rollouts needlessly slow."""
        lm, advice = self._lm, []
        if "TemplateAPI" in self._families and lm._concurrent <= 1:
            advice.append("Requests go one at a time; add num_concurrent=32 to --model_args.")
        if "HFLM" in self._families:
            if lm.batch_size == 1:
                advice.append("Replies are sampled one at a time; add --batch_size 16.")
            if lm.device.type == "cpu" and lm.model.dtype.itemsize == 2:
                advice.append("Many CPUs are slow in half precision; add dtype=float32 to --model_args.")
        return advice

    def render(self, messages: Sequence[Message]) -> Prompt:
        if self.prompt_format == "plain":
            return plain_prompt(messages)
        if self.prompt_format == "chat_template" and "LocalCompletionsAPI" in self._families:
            # The backend's own method gives a list of messages unless requests are tokenised.
            return self._lm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self._lm.apply_chat_template(list(messages))

    def overflows(self, prompt: Prompt, limit: int) -> bool:
        """Whether `prompt` is known to have more than `limit` tokens. Only a backend with a tokenizer can know."""
        return self._count_tokens is not None and len(self._count_tokens(prompt)) > limit

    def generate(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> list[str]:
        """One reply for each prompt. Only OpenAI-style APIs need the seeds."""
        lm, kwargs = self._lm, [dict(self._kwargs) for _ in prompts]
        if "LocalCompletionsAPI" in self._families and not self._families & _TAKE_NO_SEED:
            lm = _seeded(lm, prompts, kwargs, seeds)
        requests = [Instance("generate_until", {}, arguments, 0) for arguments in zip(prompts, kwargs, strict=True)]
        replies = lm.generate_until(requests)
        strips_reasoning = getattr(lm, "think_end_token", None) is not None
        return [
            (prefilled(prompt) if isinstance(prompt, str) and not strips_reasoning else "") + (reply or "")
            for prompt, reply in zip(prompts, replies, strict=True)
        ]


def _seeded(lm: LM, prompts: Sequence[Prompt], kwargs: Sequence[dict[str, Any]], seeds: Sequence[int]) -> LM:
    """Give each request its own seed, in `kwargs` or in the returned copy of `lm`.

    lm-eval sends one seed with every request, so a server that honours it would give 16 equal rollouts. It runs only
    requests with equal arguments concurrently, so a concurrent client gets its seed as each request leaves.
    """
    seeds = [derive_seed(lm._seed, seed) for seed in seeds]
    if lm._concurrent <= 1:
        for arguments, seed in zip(kwargs, seeds, strict=True):
            arguments["seed"] = seed
        return lm

    seed_of = {id(prompt): seed for prompt, seed in zip(prompts, seeds, strict=True)}  # equal prompts differ by id

    async def call(*, cache_keys: Any, gen_kwargs: dict[str, Any], **rest: Any) -> Any:
        [(prompt, _)] = cache_keys
        return await lm.amodel_call(
            cache_keys=cache_keys, gen_kwargs={**gen_kwargs, "seed": seed_of[id(prompt)]}, **rest
        )

    lm = copy.copy(lm)
    lm._batch_size = 1  # the prompts of one request would share its seed
    client = copy.copy(lm)
    client.amodel_call = call
    return client
