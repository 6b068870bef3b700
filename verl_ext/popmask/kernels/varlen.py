"""A GPU kernel: one variable-length flash call, in which each chain is a sequence over the keys of its path."""

from inspect import signature
from itertools import accumulate

import torch
from torch.nn.attention.varlen import varlen_attn

from verl_ext.popmask.kernels.sdpa import on_paths
from verl_ext.popmask.plan import Plan

# The flash kernel takes fewer key heads than query heads. Later versions of torch want to be told; 2.11 cannot be.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, window: int | None, scale: float | None
) -> torch.Tensor:
    # Flash attention aligns a sequence's last query with its last key, which is where a chain stands on its path.
    reach = (-1 if window is None else window - 1, 0)
    keys, values = on_paths(key, plan), on_paths(value, plan)
    return varlen_attn(query, keys, values, *plan.once(_sequences), scale=scale, window_size=reach, **_GROUPED)


def _sequences(plan: Plan) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    """The offsets of the chains' queries and of their keys, and the most of each that one chain has."""
    queries, keys = [chain.stop - chain.start for chain in plan.chains], [len(chain.path) for chain in plan.chains]
    query_offsets, key_offsets = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=plan.device) for lengths in (queries, keys)
    )
    return query_offsets, key_offsets, max(queries), max(keys)
