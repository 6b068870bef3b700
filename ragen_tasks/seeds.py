"""Seeds that are the same in every process."""

import hashlib
import json


def derive_seed(*parts: int | str | None) -> int:
    """A 31-bit seed, which every sampling API accepts, that depends on all of `parts`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:4], "big") >> 1
