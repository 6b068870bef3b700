"""Splitting a rank's rows into micro-batches, so that rows with a common prefix meet in one."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils.device import get_device_name
from verl.utils.tensordict_utils import index_select_tensor_dict

from verl_ext.popmask.layouts import common_prefix


class Rows(NamedTuple):
    """A batch's packed rows, laid end to end."""

    ids: np.ndarray
    depths: np.ndarray
    offsets: np.ndarray  # where each row starts, and the last one ends
    wanted: np.ndarray  # the tokens whose next one has loss

    @classmethod
    def of(cls, batch: TensorDict, pops: bool) -> "Rows":
        (ids, offsets), (depths, depth_offsets), (has_loss, loss_offsets) = (
            (batch[name].values().cpu().long().numpy(), batch[name].offsets().cpu().numpy())
            for name in ("input_ids", "depths", "loss_mask")
        )
        if not pops:
            depths = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets))
        elif not np.array_equal(depth_offsets, offsets) or depths[offsets[:-1]].any():
            raise RuntimeError("The depths of a batch do not line up with its tokens.")
        # verl's loss mask covers the response, which is the end of a row.
        places = np.arange(len(has_loss)) + np.repeat(offsets[1:] - loss_offsets[1:], np.diff(loss_offsets))
        wanted = places[has_loss != 0] - 1
        if (depths[wanted + 1] != depths[wanted] + 1).any():
            raise RuntimeError("A token with loss does not follow its parent. Build rows with `pack`.")
        return cls(ids, depths, offsets, wanted)


class Cost(NamedTuple):
    """A micro-batch computes the sum of its rows' `added`, times the greatest `width`; its first row adds `alone`."""

    alone: int
    added: int
    width: int


def split(data: TensorDict, pops: bool, replays: bool, ranks: Any) -> tuple[list[TensorDict], list[list[int]]]:
    """Micro-batches within `max_token_len_per_gpu`, equally many on all `ranks`, and the rows that each holds."""
    order, costs = (_replay_costs if replays else _tree_costs)(Rows.of(data, pops))
    counts = torch.tensor([len(_starts(costs, data["max_token_len_per_gpu"])), -len(costs)], device=get_device_name())
    dist.all_reduce(counts, op=dist.ReduceOp.MAX, group=ranks)
    count, fewest_rows = counts.abs().tolist()
    if count > fewest_rows:
        raise RuntimeError(f"One rank needs {count} micro-batches, and another has only {fewest_rows} rows.")
    indices = [order[start:stop] for start, stop in even_parts(costs, count, data["max_token_len_per_gpu"])]
    return [index_select_tensor_dict(data, rows) for rows in indices], indices


def even_parts(costs: Sequence[Cost], count: int, limit: int) -> list[tuple[int, int]]:
    """Cut rows into `count` runs, of which the dearest is as cheap as can be. `limit` must allow so few."""
    starts = _starts(costs, bisect_left(range(limit), True, key=lambda n: len(_starts(costs, n)) <= count))
    while len(starts) < count:
        start, stop = max(pairwise([*starts, len(costs)]), key=lambda run: run[1] - run[0])
        starts = sorted([*starts, (start + stop) // 2])
    return list(pairwise([*starts, len(costs)]))


def _starts(costs: Sequence[Cost], limit: int) -> list[int]:
    """Where each micro-batch starts, if each takes rows while they fit. A row past the limit stands alone."""
    starts: list[int] = []
    total = width = 0
    for index, cost in enumerate(costs):
        total, width = total + cost.added, max(width, cost.width)
        if not starts or total * width > limit:
            starts.append(index)
            total, width = cost.alone, cost.width
    return starts


def _tree_costs(rows: Rows) -> tuple[list[int], list[Cost]]:
    """In the order of their first chains, a row adds the tokens that it does not share with the one before."""
    lengths, losses = np.diff(rows.offsets).tolist(), np.diff(np.searchsorted(rows.wanted, rows.offsets)).tolist()
    firsts = [
        rows.ids[start : start + common_prefix(rows.depths[start:stop], np.arange(stop - start))]
        for start, stop in pairwise(rows.offsets)
    ]
    order = sorted(range(len(firsts)), key=lambda row: firsts[row].tobytes())
    shared = [0, *(common_prefix(firsts[a], firsts[b]) for a, b in pairwise(order))]
    # Even where rows are equal, each has logits of its own.
    return order, [Cost(lengths[r], max(lengths[r] - n, losses[r]), 1) for r, n in zip(order, shared, strict=True)]


def _replay_costs(rows: Rows) -> tuple[list[int], list[Cost]]:
    """In the order of their longest paths, which saves padding, a row adds a path for each of its chains."""
    costs = []
    for start, stop in pairwise(rows.offsets):
        paths = 1 + int((np.diff(rows.depths[start:stop]) != 1).sum())
        costs.append(Cost(paths, paths, 1 + int(rows.depths[start:stop].max())))
    order = sorted(range(len(costs)), key=lambda row: costs[row].width)
    return order, [costs[row] for row in order]
