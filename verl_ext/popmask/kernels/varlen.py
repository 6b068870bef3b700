"""A GPU kernel: one variable-length flash call, in which each chain is a sequence over the keys of its path."""

from inspect import signature
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import varlen_attn

from verl_ext.popmask.kernels.sdpa import on_paths
from verl_ext.popmask.plan import Plan

# The flash kernel takes fewer key heads than query heads. Later versions of torch want to be told; 2.11 cannot be.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}

#: About the most keys in one call. Its backward pass holds their gradients once for every head of the queries.
KEYS_AT_ONCE = 2**18


class Call(NamedTuple):
    queries: int
    keys: int
    sequences: tuple[torch.Tensor, torch.Tensor, int, int]  # the offsets of queries and of keys; the longest of each


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, window: int | None, scale: float | None
) -> torch.Tensor:
    # Flash attention aligns a sequence's last query with its last key, which is where a chain stands on its path.
    reach = (-1 if window is None else window - 1, 0)

    def flash(*arguments: Any) -> Any:
        return varlen_attn(*arguments, scale=scale, window_size=reach, **_GROUPED)

    calls, keys, values = plan.once(_calls), on_paths(key, plan), on_paths(value, plan)
    if len(calls) == 1:
        return flash(query, keys, values, *calls[0].sequences)
    query_counts, key_counts, sequences = zip(*calls, strict=True)
    parts = zip(query.split(query_counts), keys.split(key_counts), values.split(key_counts), sequences, strict=True)
    return torch.cat([flash(q, k, v, *own) for q, k, v, own in parts])


def _calls(plan: Plan) -> list[Call]:
    def offsets(lengths: list[int]) -> torch.Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=plan.device)

    calls = []
    totals = accumulate(len(chain.path) for chain in plan.chains)
    for _, group in groupby(zip(plan.chains, totals, strict=True), key=lambda pair: pair[1] // KEYS_AT_ONCE):
        chains = [chain for chain, _ in group]
        queries, keys = [chain.stop - chain.start for chain in chains], [len(chain.path) for chain in chains]
        calls.append(Call(sum(queries), sum(keys), (offsets(queries), offsets(keys), max(queries), max(keys))))
    return calls
