"""The shipped `+ext=` configs as plain values, with their interpolations unresolved."""

from functools import cache
from importlib.resources import files
from typing import Any

from omegaconf import OmegaConf

from ragen_tasks.migrations.training import FORMER_KEYS
from verl_ext.config.schema import ExtSettings, task_keys

_FOLDER = files(__package__) / "ext"


def recipe_names() -> list[str]:
    """Every shipped config, also those that only others include."""
    return sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml"))


def declared_config() -> Any:
    """What lies under core.yaml: every `ext.` key with its default. For a task's key, null keeps the task's value."""
    defaults = ExtSettings(tasks=[]).model_dump(exclude={"stabilize", "overrides"})
    return OmegaConf.create({"ext": OmegaConf.merge(defaults, task_keys(), FORMER_KEYS)})


@cache
def recipe_values(name: str) -> dict[str, Any]:
    """What one file and those that it includes set, by their dotted keys."""
    own: Any = OmegaConf.to_container(OmegaConf.create((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")))
    base, *_ = own.pop("defaults", [None])
    return (recipe_values(base) if base else flattened(unresolved(declared_config()))) | flattened(own)


def unresolved(config: Any) -> Any:
    """As plain values."""
    return OmegaConf.to_container(config, resolve=False)


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys.

    >>> flattened({"a": {"b": 1, "c": {}}, "d": [2]})
    {'a.b': 1, 'd': [2]}
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
