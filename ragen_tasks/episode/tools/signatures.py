"""A tool's schema from a function's type hints and docstring. It needs no transformers, which API users lack."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.json_schema import GenerateJsonSchema

from ragen_tasks.episode.tool import Tool
from ragen_tasks.errors import InputError

_SECTION = re.compile(r"^(Args|Arguments|Returns?|Raises|Yields|Examples?):\s*$", re.MULTILINE)
_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """What a function takes. One that a model could not be told of raises `InputError`.

    Args:
        function: With type hints, and a docstring whose `Args:` section may describe the parameters.
        name: The tool's.
        takes_self: Its first parameter is the object.
    """

    def __init__(self, function: Callable[..., Any], name: str, takes_self: bool = False) -> None:
        description, notes = _read_docstring(inspect.getdoc(function) or "")
        if not description:
            raise InputError(f"tools: {name} needs a docstring, which tells the model what it does.")
        parameters = list(inspect.signature(function).parameters.values())[takes_self:]
        try:
            hints = get_type_hints(function, include_extras=True)
            # A parameter may have the name of an attribute of pydantic's, so the fields are numbered.
            fields: Any = {f"p{place}": _field(own, hints, notes) for place, own in enumerate(parameters)}
            self._model: type[BaseModel] = create_model(name, __config__=_CONFIG, **fields)
            schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except (InputError, NameError, TypeError, PydanticUserError) as error:
            cause = str(error).partition(". Set `")[0].partition("\n")[0]
            raise InputError(f"tools: {name}: {cause}. Give each parameter a name, and a type that JSON has.") from None
        del schema["title"], schema["additionalProperties"]
        self.tool = Tool(name, "arguments", description, schema=schema)

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for a call, in the types of their hints, or pydantic's `ValidationError`."""
        values, fields = self._model.model_validate(arguments), self._model.model_fields
        return {str(fields[field].alias): getattr(values, field) for field in values.model_fields_set}


def _field(parameter: inspect.Parameter, hints: Mapping[str, Any], notes: Mapping[str, str]) -> tuple[Any, Any]:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise InputError(f"its parameter {name} is {parameter.kind.description}")
    if name not in hints:
        raise InputError(f"its parameter {name} has no type hint")
    field = Field(alias=name, description=notes[name]) if name in notes else Field(alias=name)
    return Annotated[hints[name], field], ... if parameter.default is parameter.empty else parameter.default


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and what `Args:` or `:param NAME:` says of each parameter."""
    prose, *fields = re.split(r"^:(\w[^:\n]*):", docstring, flags=re.MULTILINE)
    description, *sections = _SECTION.split(prose)
    body = "".join(text for title, text in zip(sections[::2], sections[1::2], strict=True) if title.startswith("Arg"))
    entries = re.split(r"^(\w+)(?: \(.*?\))?:", inspect.cleandoc(f"\n{body}"), flags=re.MULTILINE)[1:]
    for field, text in zip(fields[::2], fields[1::2], strict=True):
        if field.startswith("param "):
            entries += [field.split()[-1], text]
    notes = {name: " ".join(text.split()) for name, text in zip(entries[::2], entries[1::2], strict=True)}
    return " ".join(description.split()), notes
