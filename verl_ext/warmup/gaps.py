"""Random gaps in the positions of a training sequence, so that a model finds things by content and not by distance."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ragen_tasks.errors import InputError
from verl_ext.popmask.families import decoder_of

LARGEST_GAP = 12


@contextmanager
def position_gaps(model: Any, rate: float) -> Iterator[None]:
    """Within this, a share `rate` of the positions follow a gap, on average. Each forward pass draws its own.

    Only the rotary embedding sees the gaps. The attention reads the tree from the positions as they were.
    """
    if not rate:
        yield
        return
    decoder = decoder_of(model)
    if not hasattr(decoder, "rotary_emb"):
        raise InputError(f"--position-gaps needs rotary positions, which {type(model).__name__} lacks. Leave it out.")

    def spread(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if "position_ids" in kwargs:
            return args, {**kwargs, "position_ids": _with_gaps(kwargs["position_ids"], rate)}
        return (args[0], _with_gaps(args[1], rate), *args[2:]), kwargs

    with decoder.rotary_emb.register_forward_pre_hook(spread, with_kwargs=True):
        yield


def _with_gaps(positions: torch.Tensor, rate: float) -> torch.Tensor:
    count = int(positions.max()) + 1
    share = 2 * rate * torch.rand(())  # some passes have almost none, as at test time
    gaps = (torch.rand(count) < share) * torch.randint(1, LARGEST_GAP + 1, (count,))
    return positions + gaps.cumsum(0).to(positions.device)[positions]
