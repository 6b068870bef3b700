"""From a model's tokens to the reply that an episode reads, in evaluation and in training alike."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, as_thought, prefilled, with_think_tags
from ragen_tasks.episode.chat.template import template_of


class ReplyDecoder:
    """Knows how one model marks its reasoning, and what its chat template later shows of it.

    Args:
        tokenizer: One of transformers. None where only a server has it.
        template_kwargs: Passed to the chat template.
        think_end: lm-eval's `think_end_token`, as text or as an id. All up to it is left out of a reply.
    """

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any], think_end: str | int | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template_of(tokenizer, template_kwargs) if getattr(tokenizer, "chat_template", None) else None
        self.think_end: str | None = tokenizer.decode([think_end]) if isinstance(think_end, int) else think_end

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens, but for those that mark reasoning or an action."""
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        return self._without_special_tokens(text if self._has_think_end(text) else self._with_think_tags(text), ids)

    def verbatim(self, ids: Sequence[int]) -> str:
        """As `decode`, with the model's own marks of reasoning. A running text continues from this."""
        return self._without_special_tokens(self._tokenizer.decode(ids, skip_special_tokens=False), ids)

    def covering(self, ids: Sequence[int], start: str) -> list[int]:
        """The fewest of the first `ids` whose verbatim text holds `start`, with which that of all of them begins."""
        count = bisect_left(range(len(ids)), True, key=lambda count: self.verbatim(ids[:count]).startswith(start))
        return list(ids[:count])

    def complete(self, prompt: str | None, text: str, cut: bool | None) -> str:
        """What the episode gets of a decoded reply, or of a server's text.

        Reasoning that the prompt opened gets its tag back, so that an answer inside it is not taken for one.
        """
        if self.think_end and self.think_end in text:
            return text.rpartition(self.think_end)[2].lstrip()
        text = self._with_think_tags(text)
        if self.think_end and cut and not text.lstrip().startswith(THINK):  # a server may have opened it, unseen
            return THINK + text
        return prefilled(prompt or "") + text

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        """See `Policy.as_history`. A server's own template is unknown, so it is taken to erase needed reasoning."""
        if self._template:
            return self._template.as_history(reply, needs_reasoning)
        return as_thought(reply) if needs_reasoning and self._tokenizer is None else reply

    def _without_special_tokens(self, text: str, ids: Sequence[int]) -> str:
        for token in self._dropped_tokens.keys() & set(ids):
            text = text.replace(self._dropped_tokens[token], "")
        return text

    def _has_think_end(self, text: str) -> bool:
        return bool(self.think_end and self.think_end in text)

    def _with_think_tags(self, text: str) -> str:
        if self._template:
            opening, closing = self._template.reasoning_marks
            if opening and text.lstrip().startswith(opening):
                text = THINK + text.lstrip().removeprefix(opening)
            elif (mark := self._template.answer_mark) and text.lstrip().startswith(mark):
                text = text.lstrip().removeprefix(mark)
            if closing:
                text = text.replace(closing, END_THINK)
        return with_think_tags(text)

    @cached_property
    def _dropped_tokens(self) -> dict[int, str]:
        tokenizer = self._tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(number for number, token in added.items() if token.special)}
        texts = {number: tokenizer.decode([number], skip_special_tokens=False) for number in special}
        ends = (tokenizer.eos_token_id, tokenizer.pad_token_id)
        return {number: text for number, text in texts.items() if number in ends or not self._is_needed(text)}

    def _is_needed(self, token: str) -> bool:
        is_tag = re.fullmatch(r"</?\w+>", token) and without_markers(token, keep=["think", "tool_call"]) == token
        return bool(is_tag) or token == self.think_end
