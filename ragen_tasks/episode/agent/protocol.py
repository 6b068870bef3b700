"""OpenAI's chat completions, as the endpoint reads and writes them."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, field_validator

from ragen_tasks.data.escaping import valid_unicode, without_markers
from ragen_tasks.episode.chat.call_syntax import find_calls, read_json, with_json_arguments
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, after_reasoning, with_think_tags
from ragen_tasks.episode.policy import Reply
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Message, ToolSchema, map_texts

MODEL = "policy"

#: Parameters that change no reply.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_DEFAULTS = {"tool_choice": "auto", "parallel_tool_calls": True, "logprobs": False}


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
    type: Literal["text"]  # there are no images or audio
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
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        return message


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function

    def plain(self) -> ToolSchema:
        own = self.function
        parameters = own.parameters or {"type": "object", "properties": {}}
        function = {"name": own.name, "description": own.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class ChatRequest(BaseModel):
    """The parameters that take effect. The run's own settings stand for all others."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    functions: None = None  # the form before `tools`

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        """The request in a body, or an `ApiError`."""
        try:
            return cls.model_validate(read_json(body.decode()))
        except ValidationError as error:
            problem = error.errors()[0]
            raise ApiError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None

    @property
    def overruled(self) -> list[str]:
        """The names of the parameters that it sets to no effect."""
        given = (self.model_extra or {}).items()
        return [key for key, value in given if key not in _HARMLESS and value not in (None, _DEFAULTS.get(key))]

    def context(self, system: str | None) -> list[Message]:
        """Its messages, with the task's system message before its own."""
        messages = map_texts([message.plain() for message in self.messages], _as_text)
        if system and messages[0]["role"] == "system":
            return [{"role": "system", "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
        return [{"role": "system", "content": system}, *messages] if system else messages

    def schemas(self) -> list[ToolSchema]:
        """Its tools."""
        return map_texts([tool.plain() for tool in self.tools or ()], _as_text)


class Completion:
    """A reply, as the answer to a request.

    Args:
        request: Its `stop` truncates the reply, and calls are read only if it has tools.
        reply: The policy's.
        key: Unique in the episode. The calls' ids are made from it, so that a run repeats exactly.
    """

    def __init__(self, request: ChatRequest, reply: Reply, key: int) -> None:
        self._request, self._reply, self._key = request, reply, key
        text = with_think_tags(valid_unicode(reply.text))
        said = after_reasoning(text) or ""
        self._reasoning = text.removesuffix(said).replace(THINK, "").replace(END_THINK, "").strip()
        content = said.lstrip() if self._reasoning else said
        for stop in [request.stop] if isinstance(request.stop, str) else request.stop or ():
            content = content.partition(stop)[0] if stop else content
        is_cut = reply.cut and said.endswith(content)

        #: As chat templates take it.
        self.message: Message = {"role": "assistant", "content": content}
        self.is_well_formed = bool(content.strip())
        if request.tools:
            self._read_calls(content)
        self._finish = "tool_calls" if "tool_calls" in self.message else "length" if is_cut else "stop"

    def body(self) -> dict[str, Any]:
        """The response to a request that does not stream."""
        choice = {"index": 0, "message": self._sent_message(), "finish_reason": self._finish, "logprobs": None}
        return self._envelope("chat.completion", [choice], self._usage())

    def events(self) -> Iterator[str]:
        """The response as server-sent events. The reply is complete by now, so one chunk holds it."""
        delta = self._sent_message()
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        chunks: list[tuple[list[Any], Any]] = [
            ([{"index": 0, "delta": delta, "finish_reason": None}], None),
            ([{"index": 0, "delta": {}, "finish_reason": self._finish}], None),
        ]
        if (self._request.stream_options or {}).get("include_usage"):
            chunks.append(([], self._usage()))
        for choices, usage in chunks:
            yield f"data: {json.dumps(self._envelope('chat.completion.chunk', choices, usage))}\n\n"
        yield "data: [DONE]\n\n"

    def _read_calls(self, content: str) -> None:
        found = find_calls(content)
        self.is_well_formed &= not found.unreadable
        if not found.calls:
            return
        schemas = {tool.function.name: tool.function.parameters for tool in self._request.tools or ()}
        calls = []
        for place, call in enumerate(found.calls):
            typed = Tool(call.name, "arguments", schema=schemas.get(call.name) or {}).typed_call(call.arguments)
            name = f"{(self._key + place) % 16**9:09x}"  # Mistral's ids have nine letters or digits
            calls.append(_call(name, call.name, typed.arguments))
        self.message |= {"content": found.content.strip(), "tool_calls": calls}

    def _sent_message(self) -> Message:
        reasoning = {"reasoning_content": self._reasoning} if self._reasoning else {}
        return {**with_json_arguments(self.message), **reasoning}

    def _usage(self) -> dict[str, int]:
        read, written = self._reply.prompt_tokens or 0, self._reply.reply_tokens or 0
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _envelope(self, kind: str, choices: Sequence[Any], usage: Any) -> dict[str, Any]:
        head = {"id": f"chatcmpl-{self._key:x}", "object": kind, "created": int(time.time()), "model": MODEL}
        return {**head, "choices": choices, "usage": usage}


def _call(identifier: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _as_text(text: str) -> str:
    """An agent may explain the tags of reasoning and of calls. No text of its may start a message."""
    return without_markers(text, keep=["think", "tool_call", "tool_response"])
