"""The first user message of an episode."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ragen_tasks.errors import InputError, suggest


class PromptParts(NamedTuple):
    """The variables of a `prompt_template`. Those that hold others' text are escaped."""

    default: str  # the prompt that there would be with no template, less its state
    instructions: str
    rules: str
    format: str  # how to reply, and what stays in view
    question: str
    passages: str  # of plain RAG
    state: str
    max_turns: int
    row: Mapping[str, Any]  # the instance's own columns


class PromptTemplate:
    """A user's Jinja template, which runs in a sandbox. A mistake in it raises `InputError`."""

    def __init__(self, source: str) -> None:
        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
        try:
            self._template = jinja.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(f"prompt_template: line {error.lineno} is not valid Jinja: {error.message}") from None
        self._variables = meta.find_undeclared_variables(jinja.parse(source))
        if unknown := sorted(self._variables - set(PromptParts._fields)):
            choice = suggest(unknown[0], PromptParts._fields)
            raise InputError(f"prompt_template: there is no variable {unknown[0]!r}. {choice} A column is row.NAME")

    def render(self, parts: PromptParts, essentials: Mapping[str, str], instance: str) -> str:
        """The prompt. The state follows it, unless the template gives that a place.

        Args:
            parts: The variables' values.
            essentials: The texts without which the task cannot be played, by their variables.
            instance: Its name, for messages.
        """
        try:
            text = self._template.render(parts._asdict()).strip()
        except Exception as error:  # an expression can raise anything
            columns = f" The columns in `row` are: {', '.join(map(str, parts.row)) or 'none'}."
            hint = columns if "row" in self._variables else ""
            raise InputError(f"prompt_template fails on instance {instance!r}: {error}.{hint}") from None
        for name, essential in essentials.items():
            if name not in self._variables and essential not in text:
                raise InputError(f"prompt_template does not show the {name}. Add {{{{ {name} }}}} to it.")
        return text if "state" in self._variables else joined("\n\n", text, parts.state)


#: Compiles a template once for all episodes.
prompt_template = lru_cache(maxsize=16)(PromptTemplate)


def joined(separator: str, *texts: str) -> str:
    """The texts that are not empty, with the separator between them."""
    return separator.join(filter(None, texts))
