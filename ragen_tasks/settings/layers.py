"""Laying one file's keys, or one command line's, over those that it extends."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ragen_tasks.errors import InputError
from ragen_tasks.migrations.task_keys import with_current_keys
from ragen_tasks.settings.keys import Trait, keys_with
from ragen_tasks.settings.spec import TaskSpec

#: Keys whose own keys are laid over the inherited ones. Any other value replaces the inherited one.
MERGED_KEYS = ("env", "generator")

Resolve = Callable[[str], Path]


def laid_over(kind: type[TaskSpec], inherited: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """All keys so far. Those that belong to a part which `keys` replace are not inherited."""
    for name in MERGED_KEYS:
        if not isinstance(keys.get(name), Mapping | None):
            raise ValueError(f"`{name}` must hold keys and values, not {keys[name]!r}.")
    own = {name: value for name, value in keys.items() if name not in MERGED_KEYS or value is not None}
    if own.get("history") is not None:
        own.setdefault("memory", "window" if inherited.get("history") is None else inherited["memory"])
    elif "history" in own and inherited.get("memory") == "window":
        own.setdefault("memory", None)
    own = with_current_keys(own, inherited["kind"], lambda keys: kind.memory_of(_merged(inherited, keys)))

    obsolete = ["judge"] if own.get("outcome", "judge") != "judge" else []
    if own.get("agent"):
        obsolete += ["show_room"]
    if kind.memory_of(_merged(inherited, own)) != kind.memory_of(inherited):
        obsolete += ["history", "pop_rule", "memory_args"]
    return _merged({name: value for name, value in inherited.items() if name not in obsolete}, own)


def _merged(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: {**inherited.get(name, {}), **own[name]} for name in MERGED_KEYS if name in own}
    return {**inherited, **own, **sections}


def located(kind: type[TaskSpec], keys: Mapping[str, Any], resolve: Resolve, section: str = "") -> dict[str, Any]:
    """The keys with each path made absolute, also in the references to code."""
    found = {}
    for name, value in keys.items():
        if f"{section}{name}" in keys_with(kind, Trait.PATH):
            value = _located_path(value, resolve)
        elif f"{section}{name}" in keys_with(kind, Trait.CODE):
            value = located_code(value, resolve)
        elif isinstance(value, Mapping):
            value = located(kind, value, resolve, f"{section}{name}.")
        found[name] = value
    return found


def _located_path(value: Any, resolve: Resolve) -> Any:
    if isinstance(value, Mapping):  # a file for each task
        return {task: _located_path(file, resolve) for task, file in value.items()}
    return resolve(str(value)) if isinstance(value, str | Path) else value


def located_code(value: Any, resolve: Resolve) -> Any:
    """`file.py:name`, `{file.py:name: arguments}`, an MCP server or a list of those, with absolute paths."""
    if isinstance(value, list):
        return [located_code(entry, resolve) for entry in value]
    if not isinstance(value, Mapping):
        file = file_of(value)
        return f"{resolve(file)}:{value.rpartition(':')[2]}" if file else value
    if isinstance(server := value.get("mcp"), Mapping) and server.get("command"):
        with suppress(InputError):  # where the YAML's folder is unknown, the command runs in the current one
            return {**value, "mcp": {**server, "cwd": resolve(str(server.get("cwd") or "."))}}
    return {located_code(name, resolve): arguments for name, arguments in value.items()}


def file_of(reference: Any) -> str | None:
    """The file in `file.py:name`. None for any other value."""
    file = reference.rpartition(":")[0] if isinstance(reference, str) else ""
    return file if file.endswith(".py") else None
