"""The protocols that an entry may claim: built-in tasks, exactly as shipped.

A protocol is always opened by its name. Settings from a results file or an entry are only compared, never loaded, since
those of a custom task name code to run.
"""

import copy
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

from ragen_tasks.episode import Bounds, Instance
from ragen_tasks.errors import InputError
from ragen_tasks.migrations.prompts import current_text, has_first_prompts
from ragen_tasks.settings.keys import Trait, keys_with
from ragen_tasks.spec import TaskSpec, load_spec, shipped_tasks
from ragen_tasks.utils.seeds import short_hash


class Protocol:
    """An eligible task, opened."""

    def __init__(self, name: str, data_dir: str | None = None) -> None:
        if (spec := eligible_spec(name)) is None:
            raise InputError(f"{name!r} is no protocol. Entries hold the built-in games and synthetic questions.")
        self.name, self.spec = name, spec
        if data_dir and spec.needs_catalogue():
            self.spec = load_spec(name, {"env": {"data_dir": data_dir}})
        self.task = self.spec.open()
        self.instances: dict[str, Instance] = {row["id"]: row for row in self.task.instances("validation")}
        #: What identifies WebShop's products. None for other tasks.
        self.catalogue: dict[str, Any] | None = self.task.resources().get("catalogue")

    def at_version(self, version: int) -> "Protocol":
        """The protocol under the rules of one of its versions, all of which have the same instances."""
        if version == self.spec.version:
            return self
        earlier = copy.copy(self)
        earlier.task = self.spec.open_version(version)
        earlier.spec = earlier.task.spec
        return earlier

    @cached_property
    def bounds(self) -> dict[str, Bounds]:
        return dict(zip(self.instances, self.task.bounds(list(self.instances.values())), strict=True))

    @property
    def digest(self) -> str:
        """A hash of the limits, the instances and the catalogue. Rules and prompts are in the observations' hashes.

        Unlike the spec's own digest, it holds no path, and stays the same when a release adds a setting.
        """
        keys = ("task", "version", "temperature", "max_turns", "max_tokens", "max_context_tokens")
        limits = [getattr(self.spec, key, None) for key in (*keys, "max_actions_per_turn", "max_actions")]
        return short_hash([limits, list(self.instances.values()), self.catalogue], 16)


OpenProtocol = Callable[[str], Protocol]


@cache
def eligible_spec(name: str) -> TaskSpec | None:
    """That of a built-in task that needs nothing but this package, or for WebShop its catalogue."""
    spec = load_spec(name) if name in shipped_tasks() else None
    return spec if spec and spec.is_self_contained() else None


def protocol_of(task: str, settings: Mapping[str, Any]) -> str:
    """The eligible task that a run played with these settings, whatever it was called."""
    own = eligible_spec(task)
    if own and settings.get("version") not in range(1, own.version + 1):
        raise InputError(f"{task} was run at version {settings.get('version')}, not {own.version}. Run it again.")
    if own and not _departures(own, settings):
        return task
    specs = (spec for spec in map(eligible_spec, shipped_tasks()) if spec and spec.kind == settings.get("kind"))
    kin = {spec.task: _departures(spec, settings) for spec in specs}
    if same := [name for name, departures in kin.items() if not departures]:
        return same[0]
    if not kin or (task in shipped_tasks() and not own):
        raise InputError(f"{task} is not eligible: only the built-in games and synthetic questions can be replayed.")
    nearest = task if task in kin else min(kin, key=lambda name: len(kin[name]))
    raise InputError(
        f"{task} was run with settings that no built-in task has. Against {nearest}: {'; '.join(kin[nearest])}. "
        "Run it again without them; only `rollouts`, examples and `prefill` may differ."
    )


def _departures(spec: TaskSpec, settings: Mapping[str, Any]) -> list[str]:
    shipped, used = _flat(spec.model_dump(mode="json")), _flat(settings)
    if has_first_prompts(settings):
        used = {key: current_text(key, value) for key, value in used.items()}
    free = keys_with(type(spec), Trait.OPERATIONAL, Trait.UNRANKED)
    changed = [key for key in shipped if key not in free and used.get(key, shipped[key]) != shipped[key]]
    return [f"{key} is {used[key]!r:.60}, not {shipped[key]!r:.60}" for key in changed]


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    env = {f"env.{key}": value for key, value in (settings.get("env") or {}).items()}
    return {key: value for key, value in settings.items() if key != "env"} | env
