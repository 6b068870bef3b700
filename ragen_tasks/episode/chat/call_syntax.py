"""Function calls as models write them, between `<tool_call>` tags.

    Hermes, Qwen2.5 and 3    {"name": "add", "arguments": {"a": 1}}
    Qwen3-Coder, Qwen3.5     <function=add><parameter=a>1</parameter></function>
    GLM                      add<arg_key>a</arg_key><arg_value>1</arg_value>

In the last two, every value is read as text. The tool's schema says what it stands for.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ragen_tasks.episode.transcript import Message, WrittenCall

CALL, END_CALL = "<tool_call>", "</tool_call>"

MAX_DEPTH = 32  # of lists and objects in an argument


class FoundCalls(NamedTuple):
    """A reply, taken apart."""

    content: str  # all outside the calls
    calls: list[WrittenCall]
    unreadable: int  # calls that were begun, and cannot be read


def find_calls(text: str) -> FoundCalls:
    """The calls in a text, in time linear in its length.

    >>> find_calls('Adding. <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>').calls[0].arguments
    {'a': 1}
    """
    content, *parts = text.split(CALL)
    outside, calls = [content], []
    for part in parts:
        body, is_closed, rest = part.partition(END_CALL)
        outside.append(rest)
        if is_closed and (call := _read_call(body.strip())):
            calls.append(call)
    return FoundCalls("".join(outside), calls, len(parts) - len(calls))


def write_call(name: str, arguments: Any) -> str:
    """A call in Hermes's syntax. No argument can end it early, or be taken for reasoning."""
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    escaped = re.sub(r"<(?=[/|\w])|\[(?=/?THINK\])|◁", lambda mark: f"\\u{ord(mark[0]):04x}", body)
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


def read_json(text: str) -> Any:
    """A value that a transcript can hold, or a `ValueError`."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        value = json.loads(text, parse_constant=refuse, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        lists = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in lists for item in items]
    if level:
        raise ValueError("it is nested too deeply")
    # JSON can spell lone surrogates and infinite numbers, which cannot be stored.
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace"))


def _read_call(body: str) -> WrittenCall | None:
    if body.startswith("{"):
        return _read_hermes(body)
    if opened := re.match(r"<function=([^<>\s]+)>", body):
        pairs = _pairs(body, "<parameter=", ">", "</parameter>")
        arguments: Any = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        return WrittenCall(name=opened[1], arguments=arguments)
    if named := re.match(r"([\w.-]+)\s*(?:<arg_key>|\Z)", body):
        pairs = _pairs(body, "<arg_key>", "</arg_key>", "</arg_value>")
        arguments = {key: value.lstrip().removeprefix("<arg_value>") for key, value in pairs}
        return WrittenCall(name=named[1], arguments=arguments)
    return None


def _read_hermes(body: str) -> WrittenCall | None:
    try:
        call = read_json(body)
        name, arguments = call["name"], call.get("arguments", {} if len(call) == 1 else None)
        if isinstance(arguments, str):  # as in OpenAI's API
            arguments = read_json(arguments or "{}")
    except (ValueError, KeyError):
        return None
    is_call = isinstance(name, str) and re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) and isinstance(arguments, dict)
    return WrittenCall(name=name, arguments=arguments) if is_call else None


def _pairs(body: str, before_key: str, after_key: str, after_value: str) -> Iterator[tuple[str, str]]:
    for part in body.split(before_key)[1:]:
        key, _, rest = part.partition(after_key)
        yield key.strip(), rest.partition(after_value)[0]
