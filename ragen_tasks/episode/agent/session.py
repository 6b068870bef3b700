"""What an agent is given."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import ToolSchema

ToolFunction = Callable[..., Awaitable[str]]

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


@dataclass(frozen=True)
class Session:
    """One episode, as its agent meets it."""

    prompt: str  # the task
    base_url: str  # of an OpenAI-compatible endpoint on loopback, which serves this episode alone
    api_key: str = field(repr=False)
    model: str
    tools: dict[str, ToolFunction]  # each gives text, and has a signature and a docstring for frameworks to read
    tool_schemas: list[ToolSchema]  # the same tools, for a request's `tools`


def as_function(tool: Tool, call: Callable[[Tool, dict[str, Any]], Awaitable[str]]) -> ToolFunction:
    """An async function that hands its arguments to `call`, by name. Wrong ones are for the tool to refuse."""
    schema = tool.function_schema()["function"]
    properties, required = schema["parameters"].get("properties", {}), schema["parameters"].get("required", ())
    names = sorted(properties, key=lambda name: name not in required)

    async def function(*values: Any, **arguments: Any) -> str:
        if len(values) > len(names):
            raise TypeError(f"{tool.name} takes {', '.join(names) or 'no arguments'}")
        return await call(tool, {**dict(zip(names, values, strict=False)), **arguments})

    hints = {name: _TYPES.get(str(properties[name].get("type")), Any) for name in names}
    notes = "".join(f"\n    {name}: {properties[name].get('description', f'The {name}.')}" for name in names)
    function.__name__ = function.__qualname__ = tool.name
    function.__doc__ = schema["description"] + (f"\n\nArgs:{notes}" if notes else "")
    function.__annotations__ = {**hints, "return": str}
    parameters = []
    try:
        for name in names:
            default = inspect.Parameter.empty if name in required else properties[name].get("default")
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=hints[name]))
    except ValueError:  # an MCP tool may have a parameter that Python cannot name, such as "from"
        return function
    function.__signature__ = inspect.Signature(parameters, return_annotation=str)  # type: ignore[attr-defined]
    return function
