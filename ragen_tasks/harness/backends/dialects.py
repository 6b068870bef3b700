"""Requests and responses in three dialects: OpenAI's completions and Responses APIs, and Anthropic's messages.

Calls are written into a reply's text, so that episodes, caches and transcripts have one form of a reply. All else that
a message came with is kept as `Reply.native`, and goes back with it:

    fields   the message's own keys, such as `reasoning_content`
    before   the blocks that stood before its text, such as signed thinking
    calls    for each call its `name`, its `id`, and its own `fields` and `before`
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ragen_tasks.episode import Message, Reply
from ragen_tasks.episode.chat.call_syntax import with_json_arguments, write_call
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.transcript import ToolSchema
from ragen_tasks.metrics import coarse_entropy
from ragen_tasks.remote.completions import only_choice, text_of

Json = dict[str, Any]


class Dialect(NamedTuple):
    """How one API is spoken."""

    #: From lm-eval's payload, the context, the tools and an agent's options, to the request.
    write: Callable[[Json, Sequence[Message], Sequence[ToolSchema], Mapping[str, Any]], Json]
    #: From a response to its reply. A LookupError, TypeError, AttributeError or ValueError says that there is none.
    read: Callable[[Json], Reply]
    #: Sent unless the server refuses them.
    defaults: Mapping[str, Any]


def unreadable_call(error: str) -> str:
    """The reply that stands for a call which the server could not read, with what the model wrote if that is told."""
    written = re.search(r'"failed_generation":\s*("(?:[^"\\]|\\.)*")', error)
    return f"<tool_call>{written[1].replace('<', '&lt;') if written else ''}</tool_call>"


def count(value: Any) -> int | None:
    """Some servers write their counts as strings, and some write -1 for one that they lack."""
    try:
        number = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number >= 0 else None


class _Collector:
    """Takes the parts of a message in their order."""

    def __init__(self) -> None:
        self.opaque: list[Json] = []  # blocks that wait for the part which follows them
        self._native: Json = {"fields": {}, "before": [], "calls": []}
        self._text, self._calls = "", list[str]()

    def add_text(self, text: str, fields: Json) -> None:
        self._text += text
        self._native["fields"] |= fields
        self._native["before"] += self.opaque
        self.opaque = []

    def add_call(self, name: str, arguments: Any, identifier: str | None, fields: Json) -> None:
        self._calls.append(write_call(name, arguments or {}))
        self._native["calls"].append({"name": name, "id": identifier, "fields": fields, "before": self.opaque})
        self.opaque = []

    def reply(self, **counts: Any) -> Reply:
        return Reply(joined("\n", self._text, *self._calls), native=self._native, **counts)


def _others(block: Json, *known: str) -> Json:
    return {name: value for name, value in block.items() if name not in known and value is not None}


def _parts(message: Message) -> Iterator[tuple[Json | None, Json]]:
    """None for the text and then each call, with what the API had sent of it."""
    nothing: Json = {"fields": {}, "before": []}
    native = message.get("native") or {**nothing, "calls": []}
    yield None, native
    of_calls = {own["id"]: own for own in native["calls"]}
    yield from ((call, of_calls.get(call["id"], nothing)) for call in message.get("tool_calls", ()))


def _named(message: Message) -> Message:
    """For an API that has no place for a speaker's name."""
    return {**message, "content": f"{message['name']}: {message['content']}"} if message.get("name") else message


def _write_chat(payload: Json, messages: Sequence[Message], tools: Sequence[ToolSchema], options: Mapping) -> Json:
    written = []
    for message in messages:
        (_, native), *calls = _parts(message := with_json_arguments(message))
        message = {**_others(message, "native", "content"), "content": message["content"], **native["fields"]}
        if native["before"]:  # as Mistral's thinking stands in its content
            message["content"] = [*native["before"], {"type": "text", "text": message["content"] or ""}]
        if calls:
            message["tool_calls"] = [{**own["fields"], **(call or {})} for call, own in calls]
        written.append(message)
    return {**payload, "messages": written, **({"tools": list(tools)} if tools else {}), **options}


def _read_chat(body: Json) -> Reply:
    [choice], usage, parts = body["choices"], body.get("usage") or {}, _Collector()
    finish, message = choice.get("finish_reason"), choice.get("message") or {}
    # A refusal is what the model had to say, and so is a call that the server could not read.
    if "malformed_function_call" in str(finish).lower():
        parts.add_text(unreadable_call(""), {})
    elif str(finish).lower().startswith(("content_filter", "refusal")) or message.get("refusal"):
        parts.add_text(message.get("refusal") or "", {})
    elif "message" not in only_choice(body):
        parts.add_text(text_of(choice["text"]), {})
    else:
        content = message.get("content")
        parts.opaque = (
            [own for own in content if own.get("type", "text") != "text"] if isinstance(content, list) else []
        )
        parts.add_text(text_of(content), _others(message, "role", "content", "tool_calls", "refusal", "annotations"))
        for call in message.get("tool_calls") or ():
            fields = _others(call, "id", "type", "index", "function")
            parts.add_call(call["function"]["name"], call["function"].get("arguments"), call.get("id"), fields)
    steps = _top_logprobs(choice.get("logprobs") or {})
    tokens = count(usage.get("completion_tokens", len(steps) or None))
    return parts.reply(
        prompt_tokens=count(usage.get("prompt_tokens")),
        reply_tokens=tokens,
        cut=None if finish is None else finish in ("length", "model_length"),
        # Hidden reasoning counts as tokens but has no log-probabilities, so its share is the mean of the others'.
        entropy=sum(map(coarse_entropy, steps)) / len(steps) * (tokens or len(steps)) if steps and all(steps) else None,
    )


def _top_logprobs(logprobs: Json) -> list[list[float]]:
    if "content" in logprobs:
        return [[top["logprob"] for top in step.get("top_logprobs") or ()] for step in logprobs["content"] or ()]
    return [list((step or {}).values()) for step in logprobs.get("top_logprobs") or ()]


def _write_responses(payload: Json, messages: Sequence[Message], tools: Sequence[ToolSchema], options: Mapping) -> Json:
    """This API has no stops and no seed."""
    request = _others(payload, "messages", "stop", "seed", "max_tokens", "max_completion_tokens", "reasoning_effort")
    request["max_output_tokens"] = payload.get("max_tokens") or payload["max_completion_tokens"]
    request["input"] = [item for message in messages for item in _items(with_json_arguments(_named(message)))]
    if tools:  # by default it would rewrite their schemas as strict ones
        request["tools"] = [{"type": "function", **tool["function"], "strict": False} for tool in tools]
    if effort := payload.get("reasoning_effort"):
        request["reasoning"] = {"effort": effort}
    if choice := options.get("tool_choice"):
        request["tool_choice"] = choice if isinstance(choice, str) else {"type": "function", **choice["function"]}
    if shape := options.get("response_format"):
        request["text"] = {"format": {"type": shape["type"], **shape.get("json_schema", {})}}
    return request


def _items(message: Message) -> Iterator[Json]:
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": message["content"]}
        return
    for call, own in _parts(message):
        yield from own["before"]
        if call:
            yield {**own["fields"], "type": "function_call", "call_id": call["id"], **call["function"]}
        elif own["fields"]:
            yield {
                **own["fields"],
                "content": [{"type": "output_text", "text": message["content"] or "", "annotations": []}],
            }
        elif message["content"] is not None:
            yield {"role": message["role"], "content": message["content"]}


def _read_responses(body: Json) -> Reply:
    if body.get("status") in ("failed", "cancelled", "queued", "in_progress"):
        raise ValueError("it is not complete")
    usage, parts = body.get("usage") or {}, _Collector()
    for item in body["output"]:
        if item["type"] == "message":
            text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
            parts.add_text(text, _others(item, "content"))
        elif item["type"] == "function_call":
            fields = _others(item, "name", "arguments", "call_id")
            parts.add_call(item["name"], item["arguments"], item["call_id"], fields)
        else:  # reasoning that nothing follows is not sent back, since the API would refuse it
            parts.opaque.append(_others(item, "status"))
    return parts.reply(
        prompt_tokens=count(usage.get("input_tokens")),
        reply_tokens=count(usage.get("output_tokens")),
        cut=(body.get("incomplete_details") or {}).get("reason") == "max_output_tokens",
    )


def _write_anthropic(payload: Json, messages: Sequence[Message], tools: Sequence[ToolSchema], options: Mapping) -> Json:
    """All results of a reply are one user message, and so is a system message that comes later."""
    conversation = messages[1:] if messages[0]["role"] == "system" else messages
    turns = groupby(conversation, key=lambda message: "assistant" if message["role"] == "assistant" else "user")
    merged = [
        {"role": role, "content": [block for one in own for block in _blocks(_named(one))]} for role, own in turns
    ]
    functions = (tool["function"] for tool in tools)
    described = [
        {"name": own["name"], "description": own["description"], "input_schema": own["parameters"]} for own in functions
    ]
    return {**payload, "messages": merged, **({"tools": described} if tools else {})}


def _blocks(message: Message) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": message["content"]}]
    blocks: list[Json] = []
    for call, own in _parts(message):
        blocks += own["before"]
        if call:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            blocks.append({**own["fields"], "type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        elif message["content"].strip():
            blocks.append({"type": "text", "text": message["content"]})
    return blocks or [{"type": "text", "text": "(empty)"}]  # the API refuses an empty message


def _read_anthropic(body: Json) -> Reply:
    stop, usage, parts = body.get("stop_reason"), body.get("usage") or {}, _Collector()
    for block in [] if stop == "refusal" else body["content"]:
        if block.get("type", "text") == "text":
            parts.add_text(block["text"], {})
        elif block["type"] == "tool_use":
            parts.add_call(
                block["name"], block["input"], block.get("id"), _others(block, "type", "id", "name", "input")
            )
        else:
            parts.opaque.append(block)
    read = [count(tokens) or 0 for name, tokens in usage.items() if name.endswith("input_tokens")]  # cached ones apart
    return parts.reply(
        prompt_tokens=sum(read) if read else None,
        reply_tokens=count(usage.get("output_tokens")),
        cut=None if stop is None else stop in ("max_tokens", "model_context_window_exceeded"),
    )


CHAT = Dialect(_write_chat, _read_chat, {})
#: Nothing is stored on the server, so reasoning comes encrypted, and goes back with each request.
RESPONSES = Dialect(_write_responses, _read_responses, {"store": False, "include": ["reasoning.encrypted_content"]})
ANTHROPIC = Dialect(_write_anthropic, _read_anthropic, {})
