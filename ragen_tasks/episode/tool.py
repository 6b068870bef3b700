"""One kind of action, as formats and environments know it, and what carries out a user's."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ragen_tasks.episode.chat.values import read_json, typed
from ragen_tasks.episode.transcript import ToolCall, ToolSchema
from ragen_tasks.user_code.blame import Fault

#: What a user's tool may be called.
MAX_NAME = 48
NAME = rf"[A-Za-z0-9_-]{{1,{MAX_NAME}}}"

#: What a short note can say of an argument. Lists, objects and bounds need the schema itself.
_PLAIN_KEYS = {"type", "title", "description", "enum", "default"}
#: By these, a schema has arguments that its `properties` do not list.
_INDIRECT_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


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
    def needs_text(self) -> bool:
        """Whether a call with no text means nothing."""
        return not self.may_be_empty if self.schema is None else bool(self.schema.get("required"))

    @property
    def arguments_in_words(self) -> str:
        """What goes inside the tags of a user's tool, to follow its description in a prompt."""
        if self.schema is None:
            return ""
        if len(self._properties) < 2:
            return f" Its tags hold {''.join(f'only its {name}' for name in self._properties) or 'nothing'}."
        keys = (f"{name} ({schema.get('type', 'any value')})" for name, schema in self._properties.items())
        return f" Its tags hold a JSON object with the keys {', '.join(keys)}."

    @property
    def argument_notes(self) -> str:
        """What its schema says of each argument, to follow its description in a prompt."""
        is_plain = all(set(schema) <= _PLAIN_KEYS for schema in self._properties.values())
        if self.schema and not (is_plain and _INDIRECT_KEYS.isdisjoint(self.schema)):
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
        with suppress(ValueError):
            value = read_json(text or "{}")
            if isinstance(value, dict) and (len(self._properties) != 1 or value.keys() == self._properties.keys()):
                return self.typed_call(value)
        if len(self._properties) == 1:
            value = typed(self.placeholder, text, self.schema, is_bare=True)
            return ToolCall(name=self.name, arguments={self.placeholder: value})
        return ToolCall(name=self.name, arguments={"text": text}, refused=True)

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether these are the arguments of a tool that takes one text."""
        text = arguments.get(self.parameter, "")
        is_text = isinstance(text, str | int | float) and bool(self.may_be_empty or str(text).strip())
        return is_text and set(arguments) <= {self.parameter}

    def typed_call(self, arguments: Mapping[str, Any]) -> ToolCall:
        """A call with these arguments. A text becomes the value that it spells, where the schema has no room for it."""
        if self.schema is None:
            return self.call(str(arguments.get(self.parameter, "")).strip())
        values = {name: typed(name, value, self.schema) for name, value in arguments.items()}
        return ToolCall(name=self.name, arguments=values)

    def function_schema(self) -> ToolSchema:
        """The tool as OpenAI's API and chat templates take it."""
        description = self.description or "plays one action."
        own = {"required": [self.parameter]} if self.schema is None else _without_booleans(self.schema)
        defaults = {"type": "object", "properties": self._properties}
        parameters = defaults | own if self.schema is None else own | defaults
        function = {"description": description[0].upper() + description[1:], "parameters": parameters}
        return {"type": "function", "function": {"name": self.name, **function}}

    @property
    def _properties(self) -> dict[str, Any]:
        if self.schema is not None:
            return _without_booleans(self.schema).get("properties", {})
        choices = {"enum": list(self.choices)} if self.choices else {}
        return {self.parameter: {"type": "string", "description": f"The {self.parameter}.", **choices}}


class ToolResult(NamedTuple):
    """What the model is told of one call."""

    text: str
    is_error: bool = False
    is_refused: bool = False  # its arguments did not fit, so the tool never ran
    is_late: bool = False
    error: Exception | None = None

    @property
    def fault(self) -> Fault | None:
        """How the tool failed, if it did."""
        return Fault.of(self.text, self.error, is_exact=True) if self.is_error else None


def timed_out(name: str, seconds: float) -> ToolResult:
    """The result of a call that took too long."""
    return ToolResult(f"Error: {name} gave no result in {seconds:g} s.", is_error=True, is_late=True)


class ToolSource(ABC):
    """One entry of the key `tools`, in one episode."""

    @abstractmethod
    async def open(self) -> list[Tool]:
        """Set it up, and give its tools."""

    @abstractmethod
    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        """Carry out one call within the time limit. It raises `ServerError` for an infrastructure error."""

    async def close(self) -> None:  # noqa: B027 (optional)
        """Free what the episode held. It is called also if `open` raised."""


def _without_booleans(schema: Any) -> dict[str, Any]:
    """A schema that means the same, and has objects where APIs and chat templates expect them."""
    if not isinstance(schema, Mapping):
        return {"not": {}} if schema is False else {}
    plain = dict(schema)
    if isinstance(plain.get("properties"), dict):
        plain["properties"] = {name: _without_booleans(own) for name, own in plain["properties"].items()}
    if isinstance(plain.get("items"), bool | dict):
        plain["items"] = _without_booleans(plain["items"])
    return plain
