"""Errors that a user can mend."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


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
