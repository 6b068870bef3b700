"""The keys of question tasks that release 0.1.0 had under `env`, in task YAMLs, overrides and results."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

MOVED_FROM_ENV = ("memory_actions", "pop_rule", "outcome")


def with_current_keys(keys: dict[str, Any], kind: str, memory_under: Callable[[dict[str, Any]], str]) -> dict[str, Any]:
    """One layer of keys, with `memory`, `pop_rule` and `outcome` in their place.

    Args:
        keys: As they were written.
        kind: The task's.
        memory_under: The memory that the task has under some such keys.
    """
    if kind != "agentic_rag":
        return keys
    env = keys.get("env", {})
    current = {**keys, "env": {name: value for name, value in env.items() if name not in MOVED_FROM_ENV}}
    if "memory_actions" in env:
        has_stack = _as_bool(env["memory_actions"])
        if "memory" not in keys:
            current["memory"] = None if has_stack else "full"
        elif (keys["memory"] == "stack") != has_stack and keys.get("history") is None:
            raise ValueError(f"env.memory_actions contradicts `memory: {keys['memory']}`. Remove it.")
    heeded = ("pop_rule", "outcome") if memory_under(current) == "stack" else ("outcome",)
    for name in heeded:
        if name in env and current.setdefault(name, env[name]) != env[name]:
            raise ValueError(f"env.{name} is another name for `{name}`, and they differ. Remove it.")
    return current


def recorded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a results file, with the keys that the first release implied."""
    if settings.get("kind") != "agentic_rag" or "memory" in settings:
        return dict(settings)
    env = settings.get("env") or {}
    implied = {name: env[name] for name in ("pop_rule", "outcome") if name in env}
    return {**settings, **implied, **({} if env.get("memory_actions", True) else {"memory": "full"})}


def _as_bool(value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"env.memory_actions must be true or false, not {value!r}.") from None
