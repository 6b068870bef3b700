"""Hashes and seeds that are the same in every process."""

import hashlib
import json
from typing import Any


def short_hash(value: Any, digits: int = 16) -> str:
    """Stands for plain JSON where only equality matters. Entries store it, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]


def derive_seed(*parts: int | str | None) -> int:
    """A 31-bit seed, which every sampling API accepts, that depends on all of `parts`."""
    return int(short_hash(parts, 8), 16) >> 1


def rollout_seed(instance_seed: int, rollout: int) -> int:
    """The seed of an episode's chance. Rollout 0 has the reference's draws; the others are independent of it."""
    return derive_seed(instance_seed, rollout) if rollout else instance_seed
