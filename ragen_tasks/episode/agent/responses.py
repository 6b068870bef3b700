"""OpenAI's Responses API, as another form of chat completions."""

import json
import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field, model_validator

from ragen_tasks.episode.agent.protocol import MODEL, ApiError, ChatRequest, Completion, read_message
from ragen_tasks.episode.transcript import Message

Json = dict[str, Any]


class ResponsesRequest(ChatRequest):
    """Its items are read as chat messages."""

    messages: list[Any] = Field(min_length=1, alias="input")
    instructions: str | None = None
    store: bool | None = None
    conversation: None = None  # these two name what only OpenAI's servers hold
    prompt: None = None

    @model_validator(mode="before")
    @classmethod
    def _as_chat(cls, fields: Json) -> Json:
        items, text = fields.get("input", []), fields.pop("text", None) or {}
        if not isinstance(text, dict):
            raise ApiError("text: Input should be an object.")
        messages = [{"role": "user", "content": items}] if isinstance(items, str) else items
        return {**fields, "input": messages, "response_format": text.pop("format", None), **text}

    def messages_from(self, start: int) -> list[Any]:
        return _as_messages(self.messages, start)

    def preamble(self) -> list[Message]:
        return [read_message({"role": "system", "content": self.instructions}, 0)] if self.instructions else []

    def stored_as(self, completion: Completion) -> str | None:
        return None if self.store is False else f"resp_{completion.key:x}"

    def body(self, completion: Completion) -> Json:
        is_cut, (read, written) = completion.finish == "length", completion.tokens
        return {
            "id": f"resp_{completion.key:x}",
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_output(completion)),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else "auto",
            "tools": [{"type": "function", **tool["function"]} for tool in self.schemas()],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, completion: Completion) -> Iterator[str]:
        body = self.body(completion)
        begun: Json = {**body, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        opening = [(name, {"response": begun}) for name in ("created", "in_progress")]
        of_items = (event for place, item in enumerate(body["output"]) for event in _events(item, place))
        events = [*opening, *of_items, (body["status"], {"response": body})]
        for number, (name, fields) in enumerate(events):
            event = {"type": f"response.{name}", "sequence_number": number, **fields}
            yield f"event: response.{name}\ndata: {json.dumps(event)}\n\n"


def _as_messages(items: list[Any], start: int) -> list[Json]:
    """The reasoning, the text and the calls of one reply are several items, and one message."""
    messages: list[Json] = []
    reply: Json = {}  # the last message, if that is the assistant's
    for place, item in enumerate(items[start:], start):
        try:
            kind = item.get("type", "message")
            is_text = kind == "message" and item["role"] == "assistant"
            goes_on = reply and kind != "reasoning" and not (is_text and "content" in reply)
            if (is_text or kind in ("reasoning", "function_call")) and not goes_on:
                messages.append(reply := {"role": "assistant"})
            if kind == "function_call":
                reply.setdefault("tool_calls", []).append({"id": item["call_id"], "function": item})
            elif kind == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            elif kind == "reasoning":
                reply["reasoning_content"] = "\n".join(part["text"] for part in item.get("content") or item["summary"])
            elif is_text:
                reply["content"] = item["content"]
            elif kind == "message":
                messages.append(item)
            else:
                raise ApiError(f"input.{place}: items of type {kind!r} are not served. Send messages and calls.")
        except (AttributeError, KeyError, TypeError) as error:
            raise ApiError(f"input.{place} is no complete item: {error!r}.") from None
        reply = reply if messages[-1] is reply else {}
    return messages


def _output(completion: Completion) -> Iterator[Json]:
    sent, key = completion.message, f"{completion.key:x}"
    if reasoning := sent.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": f"rs_{key}", "status": "completed", "summary": [], "content": content}
    if sent["content"] is not None:
        content = [{"type": "output_text", "text": sent["content"], "annotations": []}]
        yield {"type": "message", "id": f"msg_{key}", "status": "completed", "role": "assistant", "content": content}
    for call in sent.get("tool_calls", ()):
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        yield {"type": "function_call", **ids, "status": "completed", **call["function"]}


def _events(item: Json, place: int) -> Iterator[tuple[str, Json]]:
    """An item begins empty, and one delta fills it, since the reply is complete by now."""
    at = {"output_index": place, "item_id": item["id"]}
    empty: Json = {"content": []} if "content" in item else {"arguments": ""}
    yield "output_item.added", {"output_index": place, "item": {**item, **empty, "status": "in_progress"}}
    if "content" in item:
        [part], at = item["content"], {**at, "content_index": 0}
        yield "content_part.added", {**at, "part": {**part, "text": ""}}
        yield f"{part['type']}.delta", {**at, "delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", {**at, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**at, "part": part}
    else:
        yield "function_call_arguments.delta", {**at, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**at, "name": item["name"], "arguments": item["arguments"]}
    yield "output_item.done", {"output_index": place, "item": item}
