"""From the model calls of an episode to one training row."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from verl_ext.popmask.plan import common_prefix


class Row(NamedTuple):
    """A tree of contexts, written depth first. All three tensors have one entry a token."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor  # depths in the tree
    loss_mask: torch.Tensor  # true on sampled tokens


class Forest(NamedTuple):
    """A packed sequence, and where each call's sampled tokens lie in it."""

    row: Row
    spans: list[slice]  # in the order in which the calls were given; empty for a call that sampled nothing


def pack(calls: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Row:
    """Merge each call's `(prompt_ids, sampled_ids)` into a tree in which every context is a path from a root.

    Here 2 and 3 are popped, and the sampled summary 4 stands again, without loss, where it survives:

    >>> row = pack([([1], [2]), ([1, 2, 3], [4]), ([1, 4], [5])])
    >>> row.input_ids.tolist(), row.position_ids.tolist(), row.loss_mask.int().tolist()
    ([1, 2, 3, 4, 4, 5], [0, 1, 2, 3, 1, 2], [0, 1, 0, 1, 0, 1])

    A sampled token always follows its parent in the row, so labels are the row shifted by one, as usual. Sampled tokens
    keep the order of the calls, so a call merges only with the one before it. `pack_forest` has no such limit.
    """
    ids: list[int] = []
    depths: list[int] = []
    sampled_mask: list[bool] = []
    path: list[int] = []
    for prompt, sampled in _as_lists(calls):
        if not sampled:
            continue
        shared = common_prefix(np.array(path), np.array(prompt))
        if shared == len(prompt) < len(path):
            shared -= 1  # the branch would start with a sampled token: repeat its parent
        path = prompt + sampled
        ids += path[shared:]
        depths += range(shared, len(path))
        sampled_mask += [False] * (len(prompt) - shared) + [True] * len(sampled)
    return Row(
        torch.tensor(ids, dtype=torch.long),
        torch.tensor(depths, dtype=torch.long),
        torch.tensor(sampled_mask, dtype=torch.bool),
    )


def pack_forest(calls: Iterable[tuple[Sequence[int], Sequence[int]]], keep_order: bool = False) -> Forest:
    """Pack `(prompt_ids, sampled_ids)` calls that come in any order, merging each with every path that it shares.

    Here two sub-agents take turns after the prompt 1, and `pack` would repeat the first turn of each:

    >>> row, spans = pack_forest([([1, 2], [3]), ([1, 4], [5]), ([1, 2, 3], [6]), ([1, 4, 5], [7])])
    >>> row.input_ids.tolist(), row.position_ids.tolist()
    ([1, 2, 3, 6, 4, 5, 7], [0, 1, 2, 3, 1, 2, 3])
    >>> [(span.start, span.stop) for span in spans]
    [(2, 3), (5, 6), (3, 4), (6, 7)]

    The row does not depend on the order of the calls; only identical calls take their spans in that order. A token
    stands once for each call that sampled it, or once if none did. Beyond that, only the parent of a call's first
    sampled token may be repeated. The row starts with a shortest prompt and ends with a sampled token.

    With `keep_order`, the row is that of `pack`.
    """
    listed = _as_lists(calls)
    numbers = [number for number, (_, sampled) in enumerate(listed) if sampled]
    order = numbers if keep_order else _depth_first(listed, numbers)
    row = pack(listed[number] for number in order)
    places, done = row.loss_mask.nonzero().flatten().tolist(), 0
    spans = [slice(0, 0)] * len(listed)
    for number in order:
        length = len(listed[number][1])
        spans[number] = slice(places[done], places[done] + length)
        done += length
    return Forest(row, spans)


def _depth_first(calls: list[tuple[list[int], list[int]]], numbers: list[int]) -> list[int]:
    """These numbers of calls, in an order that walks their prefix tree depth first.

    The branch with the shortest prompt goes first, so a token is met as sampled before it is met in a prompt.
    """
    numbers = sorted(numbers, key=lambda number: (len(calls[number][0]), calls[number]))
    nodes: dict[tuple[int, int | None], int] = {}  # by parent and token, numbered as they are first met
    paths = {}
    for number in numbers:
        prompt, sampled = calls[number]
        path = [-1]
        for token in (*prompt, *sampled, None):  # a call's end takes its turn among the branches that go on
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths[number] = path
    return sorted(numbers, key=paths.__getitem__)


def _as_lists(calls: Iterable[tuple[Sequence[int], Sequence[int]]]) -> list[tuple[list[int], list[int]]]:
    listed = [(list(map(int, prompt_ids)), list(map(int, sampled_ids))) for prompt_ids, sampled_ids in calls]
    for number, (prompt, _) in enumerate(listed):
        if not prompt:
            raise ValueError(f"Call {number} has an empty prompt, so nothing predicts its first sampled token.")
    return listed
