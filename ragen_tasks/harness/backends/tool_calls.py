"""Native function calls in the requests of OpenAI's and Anthropic's chat APIs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ragen_tasks.episode.chat.call_syntax import with_json_arguments
from ragen_tasks.episode.transcript import Message, ToolSchema


def openai_keys(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """The keys of a payload that hold these."""
    return {"messages": list(map(with_json_arguments, messages)), **({"tools": list(tools)} if tools else {})}


def anthropic_keys(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """The keys of a payload that hold these, less the system message. All results of a reply are one user message."""
    conversation = messages[1:] if messages[0]["role"] == "system" else messages
    turns = groupby(conversation, key=lambda message: "assistant" if message["role"] == "assistant" else "user")
    merged = [{"role": role, "content": [block for one in own for block in _blocks(one)]} for role, own in turns]
    functions = (tool["function"] for tool in tools)
    described = [
        {"name": own["name"], "description": own["description"], "input_schema": own["parameters"]} for own in functions
    ]
    return {"messages": merged, **({"tools": described} if tools else {})}


def _blocks(message: Message) -> list[dict[str, Any]]:
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": message["content"]}]
    blocks: list[dict[str, Any]] = [{"type": "text", "text": message["content"]}] if message["content"].strip() else []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    return blocks or [{"type": "text", "text": "(empty)"}]  # the API refuses an empty message
