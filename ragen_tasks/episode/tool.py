"""One kind of action, as formats and environments know it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ragen_tasks.episode.chat.call_syntax import read_json
from ragen_tasks.episode.transcript import ToolCall, ToolSchema

#: What a short note can say of an argument. Lists, objects and bounds need the schema itself.
_PLAIN_KEYS = {"type", "title", "description", "enum", "default"}


@dataclass(frozen=True)
class Tool:
    """One kind of action. It takes one text, unless it has a `schema`."""

    name: str
    parameter: str  # what the text is, such as "query"
    description: str = ""  # follows the name in the prompt: "gets passages." Without one, the tool is not listed
    aliases: tuple[str, ...] = ()
    may_be_empty: bool = False
    is_note: bool = False  # it only writes to the context, and never reaches the environment
    is_final: bool = False  # it ends the episode
    stands_alone: bool = False  # the reasoning before it does not stay in the context
    schema: Mapping[str, Any] | None = None  # the JSON schema of its arguments

    # For a game's moves, of which a reply may hold several.
    example: str | None = None
    choices: tuple[str, ...] = ()  # none where the text is free
    separator: str | None = None
    max_calls: int = 1

    @property
    def placeholder(self) -> str:
        """What stands for its text in a prompt."""
        if len(self._properties) == 1:
            return next(iter(self._properties))
        return json.dumps({name: schema.get("type", "value") for name, schema in self._properties.items()})

    @property
    def argument_notes(self) -> str:
        """What its schema says of each argument, to follow its description in a prompt."""
        if self.schema and any(set(schema) - _PLAIN_KEYS for schema in self._properties.values()):
            return f" Its arguments have the JSON schema {json.dumps(self.schema, ensure_ascii=False)}"
        notes = []
        for name, schema in (self._properties if self.schema else {}).items():
            choices = f"One of: {', '.join(map(str, schema['enum']))}." if "enum" in schema else ""
            optional = "" if name in (self.schema or {}).get("required", ()) else "Optional."
            if note := " ".join(filter(None, [schema.get("description"), choices, optional])):
                notes.append(f" {name}: {note}")
        return "".join(notes)

    def call(self, text: str) -> ToolCall:
        """The call that a text stands for: the only argument, or a JSON object of them."""
        if self.schema is None:
            return ToolCall(name=self.name, arguments={self.parameter: text})
        value = _as_json(text or "{}")
        names_arguments = isinstance(value, dict) and (
            len(self._properties) != 1 or value.keys() == self._properties.keys()
        )
        if names_arguments:
            return self.typed_call(value)
        if len(self._properties) == 1:
            return self.typed_call({self.placeholder: text})
        return ToolCall(name=self.name, arguments={"text": text}, refused=True)

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether these are the arguments of a tool that takes one text."""
        text = arguments.get(self.parameter, "")
        is_text = isinstance(text, str | int | float) and bool(self.may_be_empty or str(text).strip())
        return is_text and set(arguments) <= {self.parameter}

    def typed_call(self, arguments: Mapping[str, Any]) -> ToolCall:
        """A call with these arguments. A text is read as JSON where the schema has no room for a text."""
        if self.schema is None:
            return self.call(str(arguments.get(self.parameter, "")).strip())
        typed = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, str) and not _allows_text(self._properties.get(name, {})):
                typed[name] = _as_json(value)
        return ToolCall(name=self.name, arguments=typed)

    def function_schema(self) -> ToolSchema:
        """The tool as OpenAI's API and chat templates take it."""
        description = self.description or "plays one action."
        parameters = {"type": "object", "properties": self._properties, "required": [self.parameter]}
        function = {
            "description": description[0].upper() + description[1:],
            "parameters": dict(self.schema or parameters),
        }
        return {"type": "function", "function": {"name": self.name, **function}}

    @property
    def _properties(self) -> dict[str, Any]:
        if self.schema is not None:
            return self.schema.get("properties", {})
        choices = {"enum": list(self.choices)} if self.choices else {}
        return {self.parameter: {"type": "string", "description": f"The {self.parameter}.", **choices}}


def _as_json(text: str) -> Any:
    try:
        return read_json(text)
    except ValueError:
        return text


def _allows_text(schema: Mapping[str, Any]) -> bool:
    if "anyOf" in schema:
        return any(map(_allows_text, schema["anyOf"]))
    return "string" in schema.get("type", "object" if "$ref" in schema else "string")
