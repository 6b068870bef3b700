"""Which keys each query sees, worked out from the positions alone.

The mask: with end[j] the first i > j whose position is at most j's, token i sees j when j <= i < end[j]. Those j are
i's ancestors in the tree. So a run of consecutive positions, a chain, is plain causal attention over its own path.
"""

from itertools import pairwise
from typing import NamedTuple

import torch


class Chain(NamedTuple):
    """The last `length` tokens of `path` are consecutive in the row."""

    length: int
    path: slice | torch.Tensor  # row indices from the root down; a slice when the chain starts at a root


def chains(positions: torch.Tensor) -> list[Chain]:
    """Split one row into its chains, in order. A position of 0 starts a new tree."""
    depths = positions.cpu()
    starts = [0, *(depths.diff() != 1).nonzero().flatten().add(1).tolist(), len(depths)]
    found = []
    path = torch.arange(0)
    for start, stop in pairwise(starts):
        depth = int(depths[start])
        if not 0 <= depth <= len(path):
            raise ValueError(
                f"position_ids[{start}] is {depth}, but the path before it has {len(path)} tokens. pop_mask attention "
                "needs depths in a tree, as `pack` gives them: each tree starts at 0, and no depth is skipped."
            )
        path = torch.cat([path[:depth], torch.arange(start, stop)])
        found.append(Chain(stop - start, path.to(positions.device) if depth else slice(start, stop)))
    return found


class Plan:
    """The chains of every row in a batch, and how many layers have used them."""

    def __init__(self, position_ids: torch.Tensor, padding_mask: torch.Tensor | None = None) -> None:
        if position_ids.dim() != 2 or (padding_mask is not None and padding_mask.dim() != 2):
            raise ValueError("pop_mask attention takes position_ids, and any attention_mask, of shape (rows, tokens).")
        rows = len(position_ids if padding_mask is None else padding_mask)
        self.rows = [chains(row) for row in position_ids.expand(rows, -1)]
        self.uses = 0
        if padding_mask is not None:
            for row, is_real in zip(self.rows, padding_mask.cpu().int(), strict=True):
                for chain in row:
                    path = chain.path if isinstance(chain.path, slice) else chain.path.cpu()
                    if (is_real[path].diff() > 0).any():
                        raise ValueError("A token would see padding. Pad on the right, or give padding position 0.")
