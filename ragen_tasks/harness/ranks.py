"""Data-parallel ranks."""

from typing import TypeVar

from lm_eval.api.model import LM

T = TypeVar("T")


def from_all_ranks(lm: LM, value: T) -> list[T]:
    """Every rank's value. All ranks must call this together."""
    if lm.world_size == 1:
        return [value]
    return [lm.gather_object(value, dst=rank) for rank in range(lm.world_size)][lm.rank]
