"""The shipped `+ext=` configs as plain values, with their interpolations unresolved."""

from functools import cache
from importlib.resources import files
from typing import Any

from omegaconf import OmegaConf

_FOLDER = files(__package__) / "ext"


def recipe_names() -> list[str]:
    """Every shipped config, also those that only others include."""
    return sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml"))


@cache
def recipe_values(name: str) -> dict[str, Any]:
    """What one file sets, without what it includes."""
    values: Any = OmegaConf.to_container(OmegaConf.create((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")))
    return {section: value for section, value in values.items() if section not in ("defaults", "hydra")}


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys.

    >>> flattened({"a": {"b": 1, "c": {}}, "d": [2]})
    {'a.b': 1, 'd': [2]}
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
