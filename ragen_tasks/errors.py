"""Errors that a user can mend."""

import difflib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

S = TypeVar("S", bound="Settings")


class InputError(ValueError):
    """A file or setting is wrong. The message names it and says what to do."""


class ServerError(RuntimeError):
    """A server failed too often for the run to go on. The message gives the cause."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """For importing what the base install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"This needs {error.name}. Run: pip install 'ragen-agent-eval[{extra}]'") from None


def raised_in_words(error: BaseException) -> str:
    """An exception of users' code, with the file and line that raised it."""
    return f"{type(error).__name__}: {error} {raised_at(error)}".rstrip()


def raised_at(error: BaseException) -> str:
    """Such as "(tools.py, line 3)"."""
    frames = traceback.extract_tb(error.__traceback__)
    return f"({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `name`, or all of them when none is near."""
    choices = sorted(choices)
    near = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(choices) or '(nothing)'}."


class Settings(BaseModel):
    """Typed settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return values

    @classmethod
    def parse(cls: type[S], values: Mapping[str, Any], source: str) -> S:
        """Validate `values`. `source` tells the user where they came from."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{source}: " + "; ".join(map(_describe, error.errors()))) from None


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    return f"{key}: {message}" if key else message
