"""Splitting a rank's rows into micro-batches, so that rows with a common prefix meet in one."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils.device import get_device_name
from verl.utils.tensordict_utils import assign_non_tensor_data, get_non_tensor_data, index_select_tensor_dict

from verl_ext.popmask.plan import common_prefix

#: A key of a batch's `extra_info`: rows without advantage add nothing to the gradient.
SKIP_ZERO_ADVANTAGE = "verl_ext_skip_zero_advantage"
#: Marks a micro-batch of such rows, which runs only for its metrics.
NO_BACKWARD = "verl_ext_no_backward"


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

    def prompt(self, row: int) -> bytes:
        """The tokens of a row before its first one with loss."""
        start, stop = self.offsets[row : row + 2]
        first, after = np.searchsorted(self.wanted, [start, stop])
        return self.ids[start : self.wanted[first] + 1 if first < after else stop].tobytes()

    def separate_tokens(self) -> int:
        """What one sequence for each path from a root to a leaf would hold."""
        is_leaf = np.append(np.diff(self.depths) != 1, True)
        return int((self.depths[is_leaf] + 1).sum())


class Cost(NamedTuple):
    """A micro-batch computes the sum of its rows' `added`, times the greatest `width`; its first row adds `alone`."""

    alone: int
    added: int
    width: int


def split(data: TensorDict, pops: bool, replays: bool, ranks: Any) -> tuple[list[TensorDict], list[list[int]]]:
    """Micro-batches within `max_token_len_per_gpu`, equally many on all `ranks`, and the rows that each holds."""
    idle = _zero_advantage_rows(data, ranks) if get_non_tensor_data(data, SKIP_ZERO_ADVANTAGE, False) else []
    if not idle:
        indices = _parts(data, pops, replays, ranks)
    else:  # they go first, since gradients are reduced in the last backward pass
        indices = []
        for rows in (idle, sorted(set(range(len(data))).difference(idle))):
            parts = _parts(index_select_tensor_dict(data, rows), pops, replays, ranks)
            indices += [[rows[index] for index in part] for part in parts]
    micro_batches = [index_select_tensor_dict(data, rows) for rows in indices]
    for micro_batch, rows in zip(micro_batches, indices, strict=True):
        assign_non_tensor_data(micro_batch, NO_BACKWARD, rows[0] in idle)
    return micro_batches, indices


def _zero_advantage_rows(data: TensorDict, ranks: Any) -> list[int]:
    """Equally many on all ranks, which make each pass together. One row stays, so that every weight has a gradient."""
    pairs = zip(data["advantages"].unbind(), data["loss_mask"].unbind(), strict=True)
    rows = [row for row, (advantages, mask) in enumerate(pairs) if mask.any() and not advantages[mask != 0].any()]
    count = torch.tensor(min(len(rows), len(data) - 1), device=get_device_name())
    dist.all_reduce(count, op=dist.ReduceOp.MIN, group=ranks)
    return rows[: int(count)]


def _parts(data: TensorDict, pops: bool, replays: bool, ranks: Any) -> list[list[int]]:
    rows, limit = Rows.of(data, pops), data["max_token_len_per_gpu"]
    order, costs = (_replay_costs if replays else _tree_costs)(rows)
    runs = [(row, row + 1) for row in range(len(order))]
    groups = runs if replays else whole_groups([rows.prompt(row) for row in order], costs, limit)
    counts = torch.tensor([len(_starts(_joined(costs, groups), limit)), -len(costs)], device=get_device_name())
    dist.all_reduce(counts, op=dist.ReduceOp.MAX, group=ranks)
    count, fewest_rows = counts.abs().tolist()
    if count > fewest_rows:
        raise RuntimeError(f"One rank needs {count} micro-batches, and another has only {fewest_rows} rows.")
    if count <= len(groups):  # otherwise another rank needs more micro-batches than this one has groups
        runs = groups
    return [order[runs[start][0] : runs[stop - 1][1]] for start, stop in even_parts(_joined(costs, runs), count, limit)]


def whole_groups(prompts: Sequence[bytes], costs: Sequence[Cost], limit: int) -> list[tuple[int, int]]:
    """The runs of rows not to cut: those with one prompt where they fit in a micro-batch, and otherwise each row."""
    runs = []
    for _, members in groupby(range(len(prompts)), key=prompts.__getitem__):
        rows = list(members)
        group = (rows[0], rows[-1] + 1)
        runs += [group] if _joined(costs, [group])[0].alone <= limit else [(row, row + 1) for row in rows]
    return runs


def _joined(costs: Sequence[Cost], runs: Sequence[tuple[int, int]]) -> list[Cost]:
    """Each run as if it were one row. Its rows must have one width."""
    joined = []
    for start, stop in runs:
        first, rest = costs[start], sum(cost.added for cost in costs[start + 1 : stop])
        joined.append(Cost(first.alone + rest, first.added + rest, first.width))
    return joined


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
