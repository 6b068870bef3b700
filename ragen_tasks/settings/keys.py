"""Declaring a setting: its type, its default, its meaning and its traits, in one field.

    max_tool_chars: int = key("The characters of a tool's result that are shown", default=4000, ge=100)

The `ext.` keys of training, the reference tables, and what results, entries and checkpoints compare all follow from it.
"""

from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.utils.secrets import refuse_secrets

S = TypeVar("S", bound="Settings")


class Trait(str, Enum):
    """A key with none of these shapes scores and training, and holds a plain value."""

    OPERATIONAL = "operational"  # it changes no episode, so it is no departure, and any entry or resumed run may set it
    UNRANKED = "unranked"  # entries of one leaderboard task may differ in it
    RESUMABLE = "resumable"  # a resumed run may change it, since the checkpoint knows the training set by its content
    EVALUATION = "evaluation"  # it has no `ext.` key
    PATH = "path"  # relative to the file that sets it
    CODE = "code"  # it may be `file.py:name`, whose file is relative in the same way
    SECRET = "secret"  # an address or a command, in which a key or password is refused


def key(meaning: str, *traits: Trait, **field: Any) -> Any:
    """A field of `Settings`. A subclass that only changes its default keeps the meaning and the traits.

    Args:
        meaning: In Markdown, for the reference.
        traits: How it differs from an ordinary key.
        field: pydantic's, such as `default` and `ge`.
    """
    return Field(description=meaning, json_schema_extra={"traits": list(traits)}, **field)


class Settings(BaseModel):
    """Typed settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _know_each_key(cls, values: Any) -> Any:
        for name, value in values.items() if isinstance(values, Mapping) else ():
            if name not in cls.model_fields:
                raise ValueError(f"unknown key {name!r}. {suggest(str(name), cls.model_fields)}")
            if name in keys_with(cls, Trait.SECRET):
                refuse_secrets(name, " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        return values

    @classmethod
    def parse(cls: type[S], values: Mapping[str, Any], source: str = "") -> S:
        """Validate `values`. `source` tells the user where they came from."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = "; ".join(map(_describe, error.errors()))
            raise InputError(f"{source}: {problems}" if source else problems) from None


class DeclaredKey(NamedTuple):
    """One key, as `key` declared it."""

    name: str  # with dots, for one in a section such as `env`
    meaning: str
    traits: frozenset[Trait]


def declared_keys(settings: type[Settings]) -> Iterator[DeclaredKey]:
    """Each key, followed by those of its section, if it is one."""
    for name, field in settings.model_fields.items():
        own = (getattr(base, "model_fields", {}).get(name) for base in settings.__mro__)
        declared: Any = next((found for found in own if found and found.description), field)
        yield DeclaredKey(
            name, declared.description or "", frozenset((declared.json_schema_extra or {}).get("traits", ()))
        )
        for section in (field.annotation, *get_args(field.annotation)):
            if isinstance(section, type(Settings)) and issubclass(section, Settings):
                yield from (inner._replace(name=f"{name}.{inner.name}") for inner in declared_keys(section))


@cache
def keys_with(settings: type[Settings], *traits: Trait) -> frozenset[str]:
    """The dotted names of the keys that have any of these traits."""
    return frozenset(declared.name for declared in declared_keys(settings) if declared.traits.intersection(traits))


def _describe(problem: Mapping[str, Any]) -> str:
    name = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    return f"{name}: {message}" if name else message
