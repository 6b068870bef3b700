"""Finding the settings that differ from their defaults, and that this run would not heed."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from omegaconf import Container, DictConfig, OmegaConf

from ragen_tasks.errors import InputError, suggest
from verl_ext.config.readers import UNKNOWN, Reader, reader_of
from verl_ext.config.recipes import flattened, recipe_names, recipe_values


class Unread(NamedTuple):
    """A setting without effect."""

    key: str
    value: Any
    reader: Reader


@cache
def verls_defaults() -> dict[str, Any]:
    """By their dotted keys, with interpolations unresolved."""
    text = (files("verl") / "trainer/config/_generated_ppo_trainer.yaml").read_text(encoding="utf-8")
    return flattened(_unresolved(OmegaConf.create(text)))


def refuse_unread(config: DictConfig) -> None:
    """Raise `InputError` for every setting that should shape the run and would not. `config` is still unresolved."""
    settings = flattened(_unresolved(config))
    interpolations = " ".join(value for value in settings.values() if isinstance(value, str) and "${" in value)
    lines = []
    for unread in find_unread(config):
        if unread.reader is not UNKNOWN:
            if not unread.reader.only_tunes:
                lines.append(f"{unread.key}={unread.value} would have no effect: {unread.reader.otherwise}.")
        elif unread.key not in interpolations:
            near = suggest(unread.key, verls_defaults())
            lines.append(f"verl has no key {unread.key}. {near if near.startswith('Did') else 'Remove it.'}")
    if lines:
        raise InputError("\n".join(lines))


def idle_settings(config: DictConfig) -> Iterator[str]:
    """A warning for each cause by which settings are without effect and yet allowed."""
    keys: dict[str, list[str]] = {}
    for unread in find_unread(config):
        if unread.reader is not UNKNOWN:
            keys.setdefault(unread.reader.otherwise, []).append(unread.key)
    for cause, idle in keys.items():
        yield f"WARNING: {', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect: {cause}."


def find_unread(config: DictConfig) -> Iterator[Unread]:
    """Compare `config` with what verl and its recipe would give, wherever `READERS` says that none reads it."""
    shared = ("core", "base" if "ext" in config.data else "pop_mask")
    defaults = verls_defaults() | flattened(recipe_values(shared[0])) | flattened(recipe_values(shared[1]))
    is_heeded = cache(lambda reader: reader.is_heeded(config))
    scratch = cache(config.copy)
    settings = flattened(_unresolved(config))
    # A recipe's own value may lie idle: the user can turn off what it is for. A recipe is known by its keys.
    recipes = [flattened(recipe_values(name)) for name in recipe_names()]
    recipes = [defaults, *(recipe for recipe in recipes if recipe.keys() <= settings.keys())]
    for key, written in settings.items():
        is_default = any(key in recipe and recipe[key] == written for recipe in recipes)
        if is_default or key.endswith("._target_") or is_heeded(reader_of(key)):
            continue
        value = OmegaConf.select(config, key)
        if value != _default(scratch, key, defaults):
            yield Unread(key, value, reader_of(key))


def _default(scratch: Callable[[], DictConfig], key: str, defaults: dict[str, Any]) -> Any:
    """What `key` would come to, had it been left alone. Its default, or that of its section, may follow other keys."""
    owner = key
    while owner and owner not in defaults:
        owner = owner.rpartition(".")[0]
    if not owner:
        return None
    if "${" not in str(defaults[owner]):
        return defaults[owner] if owner == key else None
    section, _, name = owner.rpartition(".")
    parent = OmegaConf.select(scratch(), section)
    chosen = parent[name]
    parent[name] = defaults[owner]
    value = OmegaConf.select(scratch(), key)
    if parent[name] != chosen:  # other defaults follow what was chosen
        parent[name] = chosen
    return value


def _unresolved(config: Container) -> Any:
    return OmegaConf.to_container(config, resolve=False)
