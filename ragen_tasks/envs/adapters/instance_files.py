"""Instances of a Gymnasium task from a JSON Lines file."""

import json
import weakref
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from ragen_tasks.data.text import plain_keys, read_jsonl
from ragen_tasks.envs.adapters.base import MAX_SEEDS
from ragen_tasks.episode import Instance
from ragen_tasks.errors import InputError
from ragen_tasks.utils.seeds import derive_seed

_OWN_KEYS = ("id", "seed")
_SEED = TypeAdapter(NonNegativeInt)


def read_instance_file(path: Path) -> list[Instance]:
    """An instance for each line. Its keys but `id` and `seed` are the `options` of the environment's `reset`."""
    instances: dict[str, Instance] = {}
    places: dict[str, str] = {}
    for number, (place, row) in enumerate(read_jsonl(path, exact_keys=True), start=1):
        if number > MAX_SEEDS:
            raise InputError(f"{path} has over {MAX_SEEDS:,} instances. Split it.")
        instance = _instance(row, f"{path.stem}-{number}", place)
        if instance["id"] in instances:
            raise InputError(f"{place} repeats the id {instance['id']!r}. Give each instance its own.")
        if (earlier := places.setdefault(content(instance), place)) != place:
            raise InputError(f"{place} repeats {earlier}. Give it another `seed`, or raise `rollouts` instead.")
        instances[instance["id"]] = instance
    if not instances:
        raise InputError(f"{path} has no instances. Write one JSON object on each line.")
    return list(instances.values())


def content(instance: Instance) -> str:
    """All that the environment gets of an instance."""
    return json.dumps([instance["seed"], instance.get("options", {})], sort_keys=True)


def _instance(row: dict[str, Any], default_id: str, place: str) -> Instance:
    options = {key: value for key, value in row.items() if key.strip().lower() not in _OWN_KEYS}
    own = plain_keys({key: value for key, value in row.items() if key not in options}, place)
    name, seed = own.get("id"), own.get("seed")
    if seed is None:  # from the content, so that an instance is the same wherever it stands
        seed = derive_seed(json.dumps(options, sort_keys=True))
    try:
        seed = _SEED.validate_python(seed)
    except ValidationError:
        raise InputError(f"{place}: seed must be a whole number from 0, not {seed!r}.") from None
    return {"id": default_id if name in (None, "") else str(name), "seed": seed, "options": options}


def ignores_options(env: gymnasium.Env, instance: Instance) -> bool:
    """Whether a reset neither reads the instance's options nor keeps them for later, as many environments do."""
    reads = []

    class Watched(dict[str, Any]):
        def __getattribute__(self, name: str) -> Any:
            reads.append(name)
            return super().__getattribute__(name)

        def __getitem__(self, key: str) -> Any:
            reads.append(key)
            return super().__getitem__(key)

        def __contains__(self, key: object) -> bool:
            reads.append(str(key))
            return super().__contains__(key)

        def __iter__(self) -> Iterator[str]:  # with this, `**options` and `dict(options)` ask for each key too
            return super().__iter__()

    options = Watched(deepcopy(instance["options"]))
    kept = weakref.ref(options)
    env.reset(seed=instance["seed"], options=options)
    del options
    return not reads and kept() is None
