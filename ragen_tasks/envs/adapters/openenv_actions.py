"""From a reply to an OpenEnv action, by the server's JSON schema."""

import json
from collections.abc import Mapping
from typing import Any

from ragen_tasks.envs.adapters.openenv_client import InvalidAction


class ActionSchema:
    """An action with a single field of text or a number is the reply itself. Any other is a JSON object."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._definitions = schema.get("$defs", {})
        self._required = schema.get("required", [])
        #: Whether the environment is a set of MCP tools.
        self.calls_tools = {"type", "tool_name", "arguments"} == set(self._fields)

    def explain(self) -> str:
        """What the prompt says of actions."""
        if self.calls_tools:
            return 'An action is one JSON object: {"tool_name": NAME, "arguments": {...}}.'
        if (name := self._only_field()) is None:
            schema = {"properties": self._fields, "required": self._required, "$defs": self._definitions}
            shown = json.dumps({key: part for key, part in schema.items() if part}, ensure_ascii=False)
            return f"An action is one JSON object with this schema: {shown}"
        field = self._resolved(name)
        choices = f" It is one of: {', '.join(map(str, field['enum']))}." if "enum" in field else ""
        about = f" {field['description']}" if "description" in field else ""
        return f"An action is the {name} ({field['type']}) and nothing else.{choices}{about}"

    def read(self, text: str) -> dict[str, Any]:
        """The action in a reply. The server checks it against the schema."""
        if not text:
            raise InvalidAction("the reply held none.")
        if name := self._only_field():
            return {name: text if self._resolved(name)["type"] == "string" else _parsed(text)}
        action = _parsed(text[text.find("{") : text.rfind("}") + 1])  # prose or a code fence may surround it
        return {**action, "type": "call_tool"} if self.calls_tools else action

    def _only_field(self) -> str | None:
        if len(self._fields) != 1:
            return None
        [name] = self._fields
        return name if self._resolved(name).get("type") in ("string", "integer", "number", "boolean") else None

    def _resolved(self, name: str) -> dict[str, Any]:
        """A field's schema, with that of its enum where it names one."""
        field = self._fields[name]
        return {**self._definitions.get(field.get("$ref", "").rpartition("/")[2], {}), **field}


def _parsed(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # the server cannot echo NaN or a surrogate
    except (ValueError, RecursionError):
        raise InvalidAction("it must be valid JSON of the form that the rules give.") from None
    return value
