"""From a model's tokens to the reply that an episode reads, in evaluation and in training alike."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import regex

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.episode.chat.call_syntax import find_calls
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, after_reasoning, as_thought, prefilled, with_think_tags
from ragen_tasks.episode.chat.syntax import any_start_of, marks_of
from ragen_tasks.episode.chat.template import template_of
from ragen_tasks.episode.transcript import ToolSchema

# Where a reply is several messages, as gpt-oss's is, the words in their headers are no part of what it says.
_HEADERS = regex.compile(r"<\|start\|>assistant|(?:<\|channel\|>|to=|(?<=</think>))commentary\b")


class ReplyDecoder:
    """Knows how one model writes its reasoning and its calls, and what its chat template later shows of them.

    Args:
        tokenizer: One of transformers. None where only a server has it.
        template_kwargs: Passed to the chat template.
        think_end: lm-eval's `think_end_token`, as text or as an id. All up to it is left out of a reply.
    """

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any], think_end: str | int | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template_of(tokenizer, template_kwargs) if getattr(tokenizer, "chat_template", None) else None
        self.think_end: str | None = tokenizer.decode([think_end]) if isinstance(think_end, int) else think_end

    def decode(self, ids: Sequence[int], tools: Sequence[ToolSchema] = ()) -> str:
        """The text without special tokens, but for those that mark reasoning or an action.

        With `tools`, all of them stay until `complete` has read the calls.
        """
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        if tools:
            return text
        return self._without_special_tokens(text if self._has_think_end(text) else self._with_think_tags(text), ids)

    def verbatim(self, ids: Sequence[int]) -> str:
        """As `decode`, with the model's own marks of reasoning. A running text continues from this."""
        return self._without_special_tokens(self._tokenizer.decode(ids, skip_special_tokens=False), ids)

    def covering(self, ids: Sequence[int], start: str) -> list[int]:
        """The fewest of the first `ids` whose verbatim text holds `start`, with which that of all of them begins."""
        count = bisect_left(range(len(ids)), True, key=lambda count: self.verbatim(ids[:count]).startswith(start))
        return list(ids[:count])

    def complete(
        self, prompt: str | None, text: str, cut: bool | None, tools: Sequence[ToolSchema] = (), prefill: str = ""
    ) -> str:
        """What the episode gets of a decoded reply, or of a server's text.

        Reasoning that the prompt opened gets its tag back, so that an answer inside it is not taken for one. If the
        prompt has `tools`, calls are rewritten in Hermes's syntax. `prefill` moves from the prompt's end to the reply.
        """
        prompt, text = prompt and prompt.removesuffix(prefill), prefill + text
        if self.think_end and self.think_end in text:
            return self._with_standard_calls(text.rpartition(self.think_end)[2].lstrip(), tools)
        text = text if tools else self._with_think_tags(text)
        # A server may have opened the reasoning, unseen.
        is_open = self.think_end and cut and not self._with_think_tags(text).lstrip().startswith(THINK)
        return self._with_standard_calls((THINK if is_open else prefilled(prompt or "")) + text, tools)

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        """See `Policy.as_history`. A server's own template is unknown, so it is taken to erase needed reasoning."""
        if self._template:
            return self._template.as_history(reply, needs_reasoning)
        return as_thought(reply) if needs_reasoning and self._tokenizer is None else reply

    def _with_standard_calls(self, text: str, tools: Sequence[ToolSchema]) -> str:
        if not (tools and self._template):
            return text
        syntax = self._template.call_syntax
        dropped = [token for token in self._dropped_tokens.values() if token and token in text]
        ends = [token for token in dropped if not (syntax and token in syntax.marks)]
        while end := next(filter(text.endswith, ends), None):  # some backends leave the end token in
            text = text.removesuffix(end)
        found = find_calls(text, tools, syntax, self._with_think_tags_before_calls)
        content = _HEADERS.sub("", found.content)
        for token in dropped:
            content = content.replace(token, "")
        return found._replace(content=content).as_reply()

    def _with_think_tags_before_calls(self, text: str) -> str:
        """Where the header of the next message ends reasoning, a call's header begins as an answer's does."""
        text = self._with_think_tags(text)
        first, *rest = marks_of(self._template.reasoning_marks[1] if self._template else "") or [""]
        if first.startswith("<") and after_reasoning(text) is None:
            return regex.sub(regex.escape(first) + any_start_of(rest), END_THINK, text, count=1)
        return text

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
        is_tag = regex.fullmatch(r"</?\w+>", token) and without_markers(token, keep=["think", "tool_call"]) == token
        return bool(is_tag) or token == self.think_end
