"""OpenAI's chat completions, as the endpoint reads and writes them."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from ragen_tasks.data.escaping import valid_unicode, without_markers
from ragen_tasks.episode.chat.call_syntax import FoundCalls, find_calls, with_json_arguments
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, after_reasoning, with_think_tags
from ragen_tasks.episode.chat.values import read_json
from ragen_tasks.episode.policy import Reply
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.transcript import Message, ToolSchema, map_texts

MODEL = "policy"

#: Parameters that change no reply.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_DEFAULTS = {"parallel_tool_calls": True, "logprobs": False, "include": [], "truncation": "disabled"}
_HISTORY = "the history stood here"
_FIELDS = TypeAdapter(dict[str, Any])


class ApiError(Exception):
    """What the agent gets as an HTTP error."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def body(self) -> dict[str, Any]:
        """As OpenAI writes it."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class _TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]  # there are no images or audio
    text: str


class _CalledFunction(BaseModel):
    name: str
    arguments: dict[str, JsonValue] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _read(cls, arguments: Any) -> Any:
        return read_json(arguments or "{}") if isinstance(arguments, str) else arguments


class _Call(BaseModel):
    id: str = ""
    function: _CalledFunction


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None  # of the speaker
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> Message:
        """As chat templates take it."""
        text = "\n".join(part.text for part in self.content or ())
        message: Message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        if self.tool_calls:
            message["tool_calls"] = [_call(call.id, **call.function.model_dump()) for call in self.tool_calls]
        others = {"tool_call_id"} if self.role == "tool" else {"name", "reasoning_content"}
        return message | {key: value for key, value in self if key in others and value}


def read_message(sent: Any, place: int) -> Message:
    """One of a request's messages as chat templates take it, escaped, or an `ApiError`."""
    with _refusing("messages", place):
        return map_texts(_Message.model_validate(read_json(json.dumps(sent))).plain(), _as_text)


@contextmanager
def _refusing(*where: str | int) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise ApiError(f"{'.'.join(map(str, (*where, *problem['loc']))) or 'The body'}: {problem['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None


class BodyReader:
    """Reads the JSON of one agent's requests. Where the history begins as the last one did, only its rest is parsed."""

    def __init__(self) -> None:
        self._known, self._items = b"", list[Any]()

    def read(self, body: bytes) -> dict[str, Any]:
        """Its fields, or an `ApiError`. What is in the history is left for `read_message` to check."""
        with _refusing():
            if opening := re.search(rb'"(messages|input)"\s*:\s*\[', body):
                key, start = opening[1].decode(), opening.end()
                known = self._known if body.startswith(self._known, start) else b""
                rest = ("[null" if known else "[") + body[start + len(known) :].decode()
                items, end = json.JSONDecoder(strict=False).raw_decode(rest)
                fields = read_json(f'{body[:start].decode()}"{_HISTORY}"]{rest[end:]}')
                if isinstance(fields, dict) and fields.get(key) == [_HISTORY]:  # and not a key of some inner object
                    self._items = self._items + items[1:] if known else items
                    self._known = body[start : -len(rest[end - 1 :].encode())] if self._items else b""
                    return {**fields, key: self._items}
            return _FIELDS.validate_python(read_json(body.decode()))


class _Typed(BaseModel):
    """Chat completions hold its details under a key named like its type. The Responses API has them beside that."""

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, given: Any) -> Any:
        if not isinstance(given, dict) or (kind := str(given.get("type"))) in given:
            return given
        return {"type": kind, kind: {key: value for key, value in given.items() if key != "type"}}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Typed):
    type: Literal["function"]
    function: _Function

    def plain(self) -> ToolSchema:
        own = self.function
        parameters = own.parameters or {"type": "object", "properties": {}}
        function = {"name": own.name, "description": own.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(_Typed):
    allowed_tools: _Allowed


class _Format(_Typed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class ChatRequest(BaseModel):
    """The parameters that take effect, and the form of the response. The run's own settings stand for all others."""

    model_config = ConfigDict(extra="allow")

    messages: list[Any] = Field(min_length=1)  # for `read_message`
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedTools | None = None
    response_format: _Format | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    functions: None = None  # the form before `tools`

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "ChatRequest":
        """The request with these fields, or an `ApiError`."""
        with _refusing():
            request = cls.model_validate(fields)
        if isinstance(request.tool_choice, _AllowedTools):
            allowed = request.tool_choice.allowed_tools
            names, request.tool_choice = {tool.function.name for tool in allowed.tools}, allowed.mode
            request.tools = [tool for tool in request.tools or () if tool.function.name in names]
        return request

    @property
    def overruled(self) -> list[str]:
        """The names of the parameters that it sets to no effect."""
        given = (self.model_extra or {}).items()
        return [key for key, value in given if key not in _HARMLESS and value not in (None, _DEFAULTS.get(key))]

    @cached_property
    def options(self) -> dict[str, Any]:
        """What it demands of the reply, as parameters of chat completions."""
        asked = self.model_dump(
            include={"response_format", "tool_choice"} if self.tools else {"response_format"}, exclude_none=True
        )
        return {key: value for key, value in asked.items() if value not in ("auto", {"type": "text"})}

    def options_in_words(self) -> str:
        """The same, for a model that is only given a prompt."""
        choice, shape = self.options.get("tool_choice"), self.options.get("response_format")
        calls = {
            None: "",
            "none": "Reply without calling a tool.",
            "required": "Reply with a call of one of your tools.",
        }
        of_calls = f"Reply with a call of {choice['function']['name']}." if isinstance(choice, dict) else calls[choice]
        schema = {key: value for key, value in (shape or {}).get("json_schema", {}).items() if key != "strict"}
        of_shape = f"A reply{' without a call' if self.tools else ''} must be one JSON object, with no other text."
        of_schema = f"It must follow this schema: {json.dumps(schema, ensure_ascii=False)}"
        return _as_text(joined(" ", of_calls, of_shape if shape else "", of_schema if schema else ""))

    def schemas(self) -> list[ToolSchema]:
        """Its tools."""
        return map_texts([tool.plain() for tool in self.tools or ()], _as_text)

    def messages_from(self, start: int) -> list[Any]:
        """Its history from that place on, as chat messages."""
        return self.messages[start:]

    def preamble(self) -> list[Message]:
        """What stands before its messages, and is not carried over to the next request."""
        return []

    def stored_as(self, completion: "Completion") -> str | None:
        """The id by which a later request can continue from the response, if one can."""
        return None

    def body(self, completion: "Completion") -> dict[str, Any]:
        """The response, if it does not stream."""
        choice = {
            "index": 0,
            "message": completion.message,
            "finish_reason": completion.finish,
            "logprobs": None,
        }
        read, written = completion.tokens
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        head = {"id": f"chatcmpl-{completion.key:x}", "created": int(time.time()), "model": MODEL}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}

    def events(self, completion: "Completion") -> Iterator[str]:
        """The response as server-sent events. The reply is complete by now, so one chunk holds it."""
        body, delta = self.body(completion), deepcopy(completion.message)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}], "usage": None},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": completion.finish}], "usage": None},
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append({"choices": []})
        for chunk in chunks:
            yield f"data: {json.dumps({**body, 'object': 'chat.completion.chunk', **chunk})}\n\n"
        yield "data: [DONE]\n\n"


class Completion:
    """A reply, as the answer to a request.

    Args:
        request: Its `stop` truncates the reply, and calls are read only if it allows them.
        reply: The policy's.
        key: Unique in the episode. The calls' ids are made from it, so that a run repeats exactly.
    """

    def __init__(self, request: ChatRequest, reply: Reply, key: int) -> None:
        self.key, self.tokens = key, (reply.prompt_tokens or 0, reply.reply_tokens or 0)
        may_call = request.tools and request.tool_choice != "none"
        whole = valid_unicode(reply.text if may_call else with_think_tags(reply.text))
        *before, text = whole.split(END_THINK, 1)
        for stop in [request.stop] if isinstance(request.stop, str) else request.stop or ():
            text = text.partition(stop)[0] if stop else text
        text = END_THINK.join([*before, text])
        found = find_calls(text, request.schemas()) if may_call else FoundCalls(text, [])
        content = after_reasoning(found.content) or ""
        reasoning = found.content.removesuffix(content).replace(THINK, "").replace(END_THINK, "").strip()
        content = content.strip() if found.calls else content.lstrip() if reasoning else content
        fenced = "response_format" in request.options and re.fullmatch(r"\s*```\w*\n(.*)```\s*", content, re.DOTALL)

        #: As chat completions have it.
        self.message: Message = {"role": "assistant", "content": fenced[1].strip() if fenced else content}
        self.message |= {"reasoning_content": reasoning} if reasoning else {}
        if found.calls:  # Mistral's ids have nine letters or digits
            calls = [_call(f"{key + place:09x}", own.name, own.arguments) for place, own in enumerate(found.calls)]
            self.message = with_json_arguments({**self.message, "tool_calls": calls})
        self.is_well_formed = bool(content.strip() or found.calls) and not found.unreadable
        self.finish = "tool_calls" if found.calls else "length" if reply.cut and text == whole else "stop"


def _call(identifier: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _as_text(text: str) -> str:
    """An agent may explain the tags of reasoning and of calls. No text of its may start a message."""
    return without_markers(text, keep=["think", "tool_call", "tool_response"])
