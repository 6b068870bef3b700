"""What a chat template does to a context, found by rendering small ones."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from cachetools import LRUCache, cached
from jinja2 import TemplateError

from ragen_tasks.episode.chat.call_syntax import CALL, END_CALL, find_calls
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, as_thought
from ragen_tasks.episode.transcript import Message, ToolSchema, Turn, WrittenCall
from ragen_tasks.errors import InputError

#: What templates are told is today. The real date would change every prompt, and so every cache key, at midnight.
TODAY = date(2026, 1, 1)

_FIX = "Give the tokenizer another chat template"
_ASKED, _REASONED, _SAID = "probe-question", "probe-reasoning", "probe-reply"
_USER: Message = {"role": "user", "content": _ASKED}


class ChatTemplate:
    """A tokenizer's chat template with its arguments. `template_of` gives one."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, {"strftime_now": TODAY.strftime, **kwargs}

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """The text that asks for the next reply. An `InputError` says that the model would not see all of it."""
        has_system = messages[0]["role"] == "system"
        if not self._shows_messages:
            raise InputError(f"The model's chat template leaves out messages that are plain text. {_FIX}.")
        if has_system and not self._shows_system:
            raise InputError(
                "The model's chat template has no place for a system message. Leave the system message out."
            )
        if tools and self._tool_problem:
            raise InputError(
                f"The model's chat template {self._tool_problem}. {_FIX}, such as Qwen2.5's, or set `format: tags`. "
                "Behind a chat API, the server reads the calls, so any model works there."
            )
        try:
            return self._apply(messages, tools)
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses the context: {error}.") from None

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        """See `Policy.as_history`. Reasoning that is needed, and would be erased, gets other tags."""
        if END_THINK not in reply or not self._erases_reasoning:
            return reply
        if needs_reasoning:
            return as_thought(reply)
        rest, shown = reply.rpartition(END_THINK)[2], self._history(reply)
        return next((text for text in (rest.lstrip(), rest.lstrip("\n"), rest) if self._history(text) == shown), rest)

    def as_written_calls(self, turn: Turn) -> str:
        """A turn's native calls in this template's syntax, from the first opening tag to the last closing one."""
        written = self._as_written({**turn.messages(0)[0], "content": ""})
        return written[written.index(CALL) : written.rindex(END_CALL) + len(END_CALL)]

    @cached_property
    def reasoning_marks(self) -> tuple[str, str]:
        """What the model writes before its reasoning, and between that and its answer. Empty where unknown."""
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _REASONED)
        before, found, after = self._as_written({"content": _SAID, **fields}).partition(_REASONED)
        if not found or END_THINK in after:
            return "", ""
        return before.strip(), after.partition(_SAID)[0].strip()

    @cached_property
    def answer_mark(self) -> str:
        """What the model writes before an answer that has no reasoning."""
        mark = self._as_written({"content": _SAID}).partition(_SAID)[0].strip()
        return mark if self.reasoning_marks[1].endswith(mark) else ""

    @cached_property
    def _shows_messages(self) -> bool:
        text = self._history(_SAID)
        return _ASKED in text and _SAID in text

    @cached_property
    def _shows_system(self) -> bool:
        return _SAID in self._probe([{"role": "system", "content": _SAID}, _USER])

    @cached_property
    def _erases_reasoning(self) -> bool:
        return _REASONED not in self._history(f"{THINK}{_REASONED}{END_THINK}{_SAID}")

    @cached_property
    def _tool_problem(self) -> str | None:
        call = WrittenCall(name="probe_tool", arguments={"probe_argument": "some text"}, result=_SAID)
        parameters = {"type": "object", "properties": {"probe_argument": {"type": "string", "description": "Any."}}}
        tools = [{"type": "function", "function": {"name": call.name, "description": "Any.", "parameters": parameters}}]
        if call.name not in self._probe([_USER], tools):
            return "does not show the model its tools"
        turn = Turn(reply="", kept="", well_formed=True, written_calls=[call])
        written, found, _ = self._probe([_USER, *turn.messages(0)], tools).rpartition(_ASKED)[2].partition(_SAID)
        if not found:
            return "does not show the model the results of its calls"
        if [(read.name, read.arguments) for read in find_calls(written).calls] != [(call.name, call.arguments)]:
            return f"writes a call as {written.strip()!r:.200}, and only calls inside <tool_call> tags can be read"
        return None

    def _history(self, reply: str) -> str:
        return self._probe([_USER, {"role": "assistant", "content": reply}, {"role": "user", "content": "."}])

    def _as_written(self, reply: Mapping[str, Any]) -> str:
        """What follows the prompt in a conversation that ends with this reply."""
        prompt = self._probe([_USER])
        whole = self._probe([_USER, {"role": "assistant", **reply}], asks_for_reply=False)
        return whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071 (these are no paths)

    def _probe(self, messages: list[Message], tools: Sequence[ToolSchema] = (), asks_for_reply: bool = True) -> str:
        try:
            return self._apply(messages, tools, asks_for_reply)
        except (TemplateError, TypeError):
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[ToolSchema], asks_for_reply: bool = True) -> str:
        kwargs = {"tools": list(tools), **self._kwargs} if tools else self._kwargs
        return self._tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=asks_for_reply, **kwargs
        )


def _identity(tokenizer: Any, kwargs: Mapping[str, Any]) -> tuple[int, str, str]:
    return id(tokenizer), str(tokenizer.chat_template), json.dumps(dict(kwargs), default=str)


@cached(LRUCache(maxsize=8), key=_identity)  # the template keeps the tokenizer's id in use
def template_of(tokenizer: Any, kwargs: Mapping[str, Any]) -> ChatTemplate:
    """The chat template of a tokenizer that has one. `kwargs` are passed to it."""
    return ChatTemplate(tokenizer, kwargs)
