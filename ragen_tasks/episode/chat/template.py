"""What a chat template does to a context, found by rendering small ones."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from cachetools import LRUCache, cached
from jinja2 import TemplateError

from ragen_tasks.episode.chat.call_syntax import find_calls
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, as_thought, with_think_tags
from ragen_tasks.episode.chat.syntax import PROBE_NAME, CallSyntax
from ragen_tasks.episode.transcript import Message, ToolSchema, Turn
from ragen_tasks.errors import InputError

#: What templates are told is today. The real date would change every prompt, and so every cache key, at midnight.
TODAY = date(2026, 1, 1)

_FIX = "Give the tokenizer another chat template"
_ASKED, _REASONED, _SAID = "probe-question", "probe-reasoning", "probe-reply"
_USER: Message = {"role": "user", "content": _ASKED}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

#: A template whose model may call tools must write these so that they are read back.
_ARGUMENTS = {"text": "a <b>, 'é'\n", "digits": "12", "flag": False, "list": [1.5, None, {"key": "value"}]}
_TYPES = {"text": "string", "digits": "string", "flag": "boolean", "list": "array"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": own, "description": "Any."} for key, own in _TYPES.items()},
}
_TOOLS = [{"type": "function", "function": {"name": PROBE_NAME, "description": "Any.", "parameters": _PARAMETERS}}]


class ChatTemplate:
    """A tokenizer's chat template with its arguments. `template_of` gives one."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, {"strftime_now": TODAY.strftime, **kwargs}
        self._name = f"The chat template of {getattr(tokenizer, 'name_or_path', '') or 'the model'}"

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """The text that asks for the next reply. An `InputError` says that the model would not see all of it."""
        has_system = messages[0]["role"] == "system"
        if not self._shows_messages:
            raise InputError(f"{self._name} leaves out messages that are plain text. {_FIX}.")
        if has_system and not self._shows_system:
            raise InputError(f"{self._name} has no place for a system message. Leave the system message out.")
        if tools and self._tool_problem:
            raise InputError(
                f"{self._name} {self._tool_problem}. {_FIX}, such as Qwen2.5's, or set `format: tags`. "
                "Behind a chat API, the server reads the calls, so any model works there."
            )
        if tools and self.call_syntax and not self.call_syntax.is_parallel:
            messages = list(_one_call_each(messages))
        try:
            return self._apply(list(map(self._with_reasoning_apart, messages)), tools)
        except (TemplateError, TypeError) as error:
            raise InputError(f"{self._name} refuses the context: {error}.") from None

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        """See `Policy.as_history`. Reasoning that is needed, and would be erased, gets other tags."""
        if END_THINK not in reply or not self._erases_reasoning:
            return reply
        if needs_reasoning:
            return as_thought(reply)
        rest, shown = reply.rpartition(END_THINK)[2], self._history(reply)
        return next((text for text in (rest.lstrip(), rest.lstrip("\n"), rest) if self._history(text) == shown), rest)

    def as_written_calls(self, turn: Turn) -> str:
        """A turn's native calls as the model would write them, up to the end of its turn."""
        written = self._written_calls({**turn.messages(0)[0], "content": ""})
        return written.removesuffix(self._as_written({"content": _SAID}).rpartition(_SAID)[2]).strip("\n")

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How the model writes calls, if that can be learnt."""
        usual = self._as_written({"content": _SAID, **dict.fromkeys(_REASONING_FIELDS, _REASONED)})
        try:
            syntax = CallSyntax(lambda calls: self._written_calls(_calling(*calls)), usual)
        except ValueError:
            return None
        return syntax if self._reads_back(syntax) else None

    @cached_property
    def reasoning_marks(self) -> tuple[str, str]:
        """What the model writes before its reasoning, and between that and its answer. Empty where unknown."""
        fields = dict.fromkeys(_REASONING_FIELDS, _REASONED)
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
        if PROBE_NAME not in self._probe([_USER], _TOOLS):
            return "does not show the model its tools"
        if _SAID not in self._after_a_call():
            return "does not show the model the results of its calls"
        if "digits" not in (written := self._written_calls(_calling(_ARGUMENTS))):
            return "does not show the model its calls"
        if not (self.call_syntax or self._reads_back(None)):
            return f"writes calls that cannot be read back exactly, such as {written.strip()!r:.300}"
        return None

    def _reads_back(self, syntax: CallSyntax | None) -> bool:
        made = [_ARGUMENTS, {}] if syntax and syntax.is_parallel else [_ARGUMENTS]
        found = find_calls(self._written_calls(_calling(*made)), _TOOLS, syntax)
        return [(call.name, call.arguments) for call in found.calls] == [(PROBE_NAME, own) for own in made]

    @cached_property
    def _takes_reasoning(self) -> tuple[bool, bool]:
        """Whether it shows a field of reasoning beside calls, and whether it does if the message has text too."""
        fields = dict.fromkeys(_REASONING_FIELDS, _REASONED)
        return _REASONED in self._after_a_call(**fields), _REASONED in self._after_a_call(**fields, content="Text.")

    def _with_reasoning_apart(self, message: Message) -> Message:
        """A message with the reasoning before its calls in the field that the template reads, if it reads one."""
        reasoning, said = message.get("reasoning_content"), message["content"] or ""
        has_reasoning = reasoning or ("tool_calls" in message and END_THINK in said)
        if not (has_reasoning and self._takes_reasoning[0]):
            return message
        if not reasoning:
            reasoning, _, said = said.rpartition(END_THINK)
            reasoning, said = reasoning.replace(THINK, "").replace(END_THINK, "").strip(), said.lstrip()
        if "tool_calls" in message and not self._takes_reasoning[1]:
            reasoning, said = f"{reasoning}\n\n{said}".strip(), ""
        return {**message, "content": said, **dict.fromkeys(_REASONING_FIELDS if reasoning else (), reasoning)}

    def _after_a_call(self, **fields: str) -> str:
        result = {"role": "tool", "tool_call_id": "probe0000", "content": _SAID}
        return self._probe([_USER, {**_calling(_ARGUMENTS), **fields}, result], _TOOLS)

    def _written_calls(self, message: Message) -> str:
        """A reply that has calls alone, less any empty reasoning before them."""
        written = self._as_written(message, _TOOLS)
        before = written.partition(message["tool_calls"][0]["function"]["name"])[0].partition("{")[0]
        return with_think_tags(before).rpartition(END_THINK)[2] + written.removeprefix(before)

    def _history(self, reply: str) -> str:
        return self._probe([_USER, {"role": "assistant", "content": reply}, {"role": "user", "content": "."}])

    def _as_written(self, reply: Mapping[str, Any], tools: Sequence[ToolSchema] = ()) -> str:
        """What follows the prompt in a conversation that ends with this reply."""
        prompt = self._probe([_USER], tools)
        whole = self._probe([_USER, {"role": "assistant", **reply}], tools, asks_for_reply=False)
        shared = commonprefix([prompt, whole])  # noqa: RUF071 (these are no paths)
        return whole.removeprefix(re.sub(r"<[^<>\s]*\Z", "", shared))  # two tags may begin alike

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


def _calling(*calls: Mapping[str, Any]) -> Message:
    functions = ({"name": PROBE_NAME, "arguments": arguments} for arguments in calls)
    made = [{"id": f"probe000{place}", "type": "function", "function": own} for place, own in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """A context in which parallel calls follow one another, each with its result."""
    asking: Message = {}
    waiting: dict[str, Any] = {}
    for message in messages:
        if len(message.get("tool_calls", ())) > 1:
            asking, waiting = message, {call["id"]: call for call in message["tool_calls"]}
            continue
        if call := waiting.pop(message.get("tool_call_id", ""), None):
            yield {**asking, "tool_calls": [call]}
            asking = {"role": "assistant", "content": ""}
        yield message


def _identity(tokenizer: Any, kwargs: Mapping[str, Any]) -> tuple[int, str, str]:
    return id(tokenizer), str(tokenizer.chat_template), json.dumps(dict(kwargs), default=str)


@cached(LRUCache(maxsize=8), key=_identity)  # the template keeps the tokenizer's id in use
def template_of(tokenizer: Any, kwargs: Mapping[str, Any]) -> ChatTemplate:
    """The chat template of a tokenizer that has one. `kwargs` are passed to it."""
    return ChatTemplate(tokenizer, kwargs)
