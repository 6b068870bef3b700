"""The classes that a task's `memory` and `format` name."""

from ragen_tasks.episode.formats import FORMATS, Format
from ragen_tasks.episode.formats.agent import AgentFormat
from ragen_tasks.episode.memory import MEMORIES, Memory
from ragen_tasks.episode.prompt import prompt_template
from ragen_tasks.settings.spec import TaskSpec
from ragen_tasks.user_code.loading import class_named


def memory_class(spec: TaskSpec) -> type[Memory]:
    """A built-in rule, or the user's."""
    return class_named(spec.memory, "memory", MEMORIES, Memory)


def format_class(spec: TaskSpec) -> type[Format]:
    """A built-in format, or the user's. An agent has its own."""
    return AgentFormat if spec.agent else class_named(spec.format, "format", FORMATS, Format)  # type: ignore[type-abstract]


def check_parts(spec: TaskSpec) -> None:
    """Raise `ValueError` for a key that the memory, the format or the prompt cannot heed."""
    memory_class(spec).check(spec)
    format_class(spec).check(spec)
    if spec.prompt_template is not None:
        prompt_template(spec.prompt_template)
