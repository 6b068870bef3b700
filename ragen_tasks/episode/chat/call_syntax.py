"""Function calls in a reply.

Episodes, caches and transcripts hold them in Hermes's syntax, whatever the model wrote, so that a reply can be read
again with no tokenizer. These three are always read:

    Hermes, Qwen2.5 and 3    <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
    Qwen3-Coder, Qwen3.5     <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    GLM                      <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import regex

from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, after_reasoning, with_think_tags
from ragen_tasks.episode.chat.syntax import PROBE_NAME, CallSyntax, ReadCall
from ragen_tasks.episode.chat.values import typed
from ragen_tasks.episode.transcript import Message, ToolSchema, WrittenCall

CALL, END_CALL = "<tool_call>", "</tool_call>"

#: These end a reply whose calls could not be read in its model's own syntax, and hold the reason.
_NOTE, _END_NOTE = "\n<unreadable_call>", "</unreadable_call>"
_CALL_WITHOUT_TAGS = r'\{\s*+"name":\s*+"[\w.-]++",\s*+"(?:arguments|parameters)":'
_MAX_DRAFTS = 100  # calls inside reasoning that are passed over, so that time stays linear


class FoundCalls(NamedTuple):
    """A reply, taken apart."""

    content: str  # all outside the calls, with reasoning between think tags
    calls: list[WrittenCall]
    unreadable: str = ""  # why, if a call was begun and cannot be read. Then there are no calls

    def as_reply(self) -> str:
        """The text in which `find_calls` finds the same, with no other syntax to help it."""
        if self.unreadable:
            return f"{self.content}{_NOTE}{self.unreadable}{_END_NOTE}"
        return self.content + "\n".join(write_call(call.name, call.arguments) for call in self.calls)


def find_calls(
    text: str,
    tools: Sequence[ToolSchema] = (),
    own_syntax: CallSyntax | None = None,
    tidy: Callable[[str], str] = with_think_tags,
) -> FoundCalls:
    """Read a reply from the left. A call inside reasoning is no call, and a tag inside a call is no reasoning.

    >>> find_calls('Adding. <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>').calls[0].arguments
    {'a': 1}

    Args:
        text: The whole reply.
        tools: Their schemas give the arguments their types.
        own_syntax: The model's.
        tidy: Gives think tags to the reasoning in a text outside calls.
    """
    if text.endswith(_END_NOTE) and _NOTE in text:
        content, _, reason = text.removesuffix(_END_NOTE).rpartition(_NOTE)
        return FoundCalls(content, [], reason)
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    syntaxes = [*filter(None, [own_syntax]), *_standard_syntaxes()]
    try:
        content, calls = _take_apart(text, syntaxes, tidy, schemas)
    except ValueError as error:
        return FoundCalls(tidy(text), [], str(error))
    written = []
    for name, arguments, are_bare in calls:
        if name in schemas:
            arguments = {key: typed(key, value, schemas[name], are_bare) for key, value in arguments.items()}
        written.append(WrittenCall(name=name, arguments=arguments))
    return FoundCalls(content, written)


def write_call(name: str, arguments: Any) -> str:
    """A call in Hermes's syntax. No argument can end it early, or be taken for reasoning."""
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    escaped = regex.sub(r"<(?=[/|\w])|\[(?=/?THINK\])|◁", lambda mark: f"\\u{ord(mark[0]):04x}", body)
    return f"{CALL}\n{escaped}\n{END_CALL}"


def with_json_arguments(message: Message) -> Message:
    """A message as OpenAI's API has it. Chat templates take a call's arguments as an object, and the API as text."""
    if "tool_calls" not in message:
        return dict(message)
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "content": message["content"] or None, "tool_calls": calls}


def _take_apart(
    text: str, syntaxes: Sequence[CallSyntax], tidy: Callable[[str], str], schemas: Mapping[str, Any]
) -> tuple[str, list[ReadCall]]:
    starts, marks = _patterns(*syntaxes)
    known_keys = {key for schema in schemas.values() for key in schema.get("properties") or ()}
    pieces, calls, at, drafts = list[str](), list[ReadCall](), 0, 0

    def add(prose: str) -> None:
        said = after_reasoning(prose)
        if stray := marks.search(prose if calls else said or ""):
            raise ValueError(f"{stray[0]} is not part of a complete call")
        if said is None or prose.count(END_THINK) > prose.count(THINK):  # so the calls before it were drafts
            calls.clear()
        pieces.append(prose)

    for begun in starts.finditer(text):
        if begun.start() < at or drafts == _MAX_DRAFTS:
            continue
        prose = tidy(text[at : begun.start()])
        if after_reasoning(prose) is None:
            drafts += 1
            continue
        syntax = next(syntax for place, syntax in enumerate(syntaxes) if begun[f"syntax{place}"] is not None)
        add(syntax.without_lead_in(prose))
        read, at = syntax.read(text, begun.start(), known_keys)
        calls += read
    add(tidy(text[at:]))
    return "".join(pieces), calls


@cache
def _patterns(*syntaxes: CallSyntax) -> tuple[Any, Any]:
    starts = "|".join(f"(?P<syntax{place}>{syntax.start})" for place, syntax in enumerate(syntaxes))
    marks = sorted(regex.escape(mark) for syntax in syntaxes for mark in syntax.marks)
    return regex.compile(starts), regex.compile("|".join([*marks, _CALL_WITHOUT_TAGS]))


@cache
def _standard_syntaxes() -> list[CallSyntax]:
    def hermes(calls: Sequence[Mapping[str, Any]]) -> str:
        return "".join(write_call(PROBE_NAME, arguments) for arguments in calls)

    def in_pairs(call: str, pair: str, calls: Sequence[Mapping[str, Any]]) -> str:
        bodies = ("".join(pair.format(*item) for item in arguments.items()) for arguments in calls)
        return "".join(CALL + call.format(PROBE_NAME, body) + END_CALL for body in bodies)

    qwen = partial(in_pairs, "<function={}>{}</function>", "<parameter={}>\n{}\n</parameter>")
    glm = partial(in_pairs, "{}{}", "<arg_key>{}</arg_key><arg_value>{}</arg_value>")
    return [CallSyntax(hermes), CallSyntax(qwen), CallSyntax(glm)]
