"""Seeds that are the same in every process."""

import hashlib
import json


def derive_seed(*parts: int | str | None) -> int:
    """A 31-bit seed, which every sampling API accepts, that depends on all of `parts`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:4], "big") >> 1


def rollout_seed(instance_seed: int, rollout: int) -> int:
    """The seed of an episode's chance. Rollout 0 has the reference's draws; the others are independent of it."""
    return derive_seed(instance_seed, rollout) if rollout else instance_seed
