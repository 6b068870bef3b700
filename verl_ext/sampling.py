"""A rollout server as the policy of one episode."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ragen_tasks.episode import Episode, Message, Policy, Reply
from ragen_tasks.episode.chat.decoding import ReplyDecoder
from ragen_tasks.episode.encoding import PLAIN_STOP, Prompt, encode_prompt, first_tokens
from ragen_tasks.episode.transcript import ToolSchema
from ragen_tasks.errors import InputError
from ragen_tasks.utils.seeds import derive_seed

#: (prompt ids, sampling parameters) -> verl's TokenOutput
Generate = Callable[[list[int], dict[str, Any]], Awaitable[Any]]
#: The key of a reply's `extra_fields` that holds each token's version, where a reply may span weight updates.
VERSIONS_FIELD = "weight_versions"


class SampledCall(NamedTuple):
    """One turn's tokens, exactly as the server got and gave them."""

    prompt_ids: list[int]
    reply_ids: list[int]
    log_probs: list[float]
    weight_versions: list[int]  # for each token, how many steps the weights that sampled it had been trained

    @classmethod
    def of(cls, prompt_ids: Sequence[int], output: Any, length: int | None = None) -> "SampledCall":
        """From verl's `TokenOutput`, or from its first `length` tokens."""
        ids, fields = list(output.token_ids[:length]), output.extra_fields
        versions = fields.get(VERSIONS_FIELD, [fields.get("min_global_steps") or 0] * len(ids))
        return cls(list(prompt_ids), ids, list(output.log_probs or [])[:length], versions[:length])


class ServerPolicy(Policy):
    """Samples as lm-eval does: from a context that is encoded from its text, and on to the model's own end token.

    An earlier reply may therefore be encoded otherwise than it was sampled. `pack` then branches, and trains the
    sampled ids. No closing tag stops a reply, since a later `</think>` would make it part of the reasoning. A
    running text is the exception: its reply ends with its action, and tokens past that are not trained on.

    Args:
        generate: The server.
        tokenizer: The model's.
        template_kwargs: Passed to the chat template.
        params: verl's sampling parameters.
        seed: Where given, each turn's seed is derived from these numbers.
        decoder: Of the same tokenizer and template. It is slow to make, so episodes should share one.
    """

    def __init__(
        self,
        generate: Generate,
        tokenizer: Any,
        template_kwargs: Mapping[str, Any],
        params: Mapping[str, Any],
        seed: Sequence[int] | None = None,
        decoder: ReplyDecoder | None = None,
    ) -> None:
        self._generate, self._tokenizer, self._template_kwargs = generate, tokenizer, template_kwargs
        self._params, self._seed = params, seed
        self._decoder = decoder or ReplyDecoder(tokenizer, template_kwargs)
        #: One for each reply so far.
        self.calls: list[SampledCall] = []

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        return encode_prompt(messages, self._tokenizer, self._template_kwargs, tools=tools)

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        return self._decoder.as_history(reply, needs_reasoning)

    def first_tokens(self, text: str, count: int) -> str:
        return first_tokens(text, count, self._tokenizer)

    async def reply(self, prompt: Prompt, episode: Episode) -> Reply:
        assert prompt.ids is not None and prompt.text is not None
        max_tokens, is_plain = episode.settings.max_tokens, not self._tokenizer.chat_template
        request = {**self._params, "max_tokens": max_tokens}
        running = episode.format if episode.format.is_running_text else None
        if running or is_plain:
            request["stop"] = list(running.stops) if running else [PLAIN_STOP]
        if self._seed is not None:
            request["seed"] = derive_seed(*self._seed, len(self.calls) if prompt.key is None else prompt.key)
        output = await self._generate(prompt.ids, request)
        if output.stop_reason == "aborted" or not output.token_ids:
            return Reply(failure=f"The rollout server gave no reply (stop reason: {output.stop_reason}).")

        ids = list(output.token_ids)
        if running and (end := running.end_of(text := self._decoder.verbatim(ids))):
            ids = self._decoder.covering(ids, text[:end])
        self.calls.append(SampledCall.of(prompt.ids, output, len(ids)))

        # The server reports a stop string, an end token and the token limit alike, so the tokens tell them apart.
        ended = len(ids) < max_tokens or ids[-1] in self._tokenizer.all_special_ids
        if running:
            return Reply(self._decoder.verbatim(ids), reply_tokens=len(ids), cut=not ended)
        text = self._decoder.decode(ids, prompt.tools)
        if is_plain and PLAIN_STOP in text:
            text, ended = text.partition(PLAIN_STOP)[0], True
        text = self._decoder.complete(prompt.text, text, not ended, prompt.tools, prompt.prefill)
        return Reply(text, reply_tokens=len(ids), cut=not ended)


def check_tags(tokenizer: Any, tags: Sequence[str]) -> None:
    """Refuse a tokenizer that would drop one of these tags from a reply."""
    decoder = ReplyDecoder(tokenizer, {})
    for tag in (f"<{slash}{name}>" for name in ("think", *tags) for slash in ("", "/")):
        if tag not in (back := decoder.decode(tokenizer.encode(tag, add_special_tokens=False))):
            raise InputError(
                f"The model's tokenizer decodes {tag} as {back!r}, so no action could be read. "
                "Add it to the tokenizer as a token that is neither the end token nor the padding."
            )
