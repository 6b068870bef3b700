"""From the model calls of an episode to one training row."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch


class Row(NamedTuple):
    """A tree of contexts, written depth first. All three tensors have one entry a token."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor  # depths in the tree
    loss_mask: torch.Tensor  # true on sampled tokens, in the order of the calls


def pack(calls: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Row:
    """Merge each call's `(prompt_ids, sampled_ids)` into a tree in which every context is a path from a root.

    Here 2 and 3 are popped, and the sampled summary 4 stands again, without loss, where it survives:

    >>> row = pack([([1], [2]), ([1, 2, 3], [4]), ([1, 4], [5])])
    >>> row.input_ids.tolist(), row.position_ids.tolist(), row.loss_mask.int().tolist()
    ([1, 2, 3, 4, 4, 5], [0, 1, 2, 3, 1, 2], [0, 1, 0, 1, 0, 1])

    A sampled token always follows its parent in the row, so labels are the row shifted by one, as usual.
    """
    ids: list[int] = []
    depths: list[int] = []
    sampled_mask: list[bool] = []
    path: list[int] = []
    for number, (prompt_ids, sampled_ids) in enumerate(calls):
        prompt, sampled = list(map(int, prompt_ids)), list(map(int, sampled_ids))
        if not prompt:
            raise ValueError(f"Call {number} has an empty prompt, so nothing predicts its first sampled token.")
        if not sampled:
            continue
        shared = _common_prefix(path, prompt)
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


def _common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
