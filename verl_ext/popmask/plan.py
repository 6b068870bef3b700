"""Which keys each query sees, worked out from the positions alone.

The mask: with end[j] the first i > j whose position is at most j's, token i sees j when j <= i < end[j]. Those j are
i's ancestors in the tree. So a run of consecutive positions, a chain, is plain causal attention over its own path.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class Chain(NamedTuple):
    """The tokens from `start` to `stop` have consecutive positions."""

    start: int
    stop: int
    path: np.ndarray  # indices from the root down, which end with the chain's own


def chains(depths: np.ndarray) -> Iterator[Chain]:
    """Split a row into its chains, in order. A position of 0 starts a new tree."""
    path = np.arange(0)
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(depths) != 1) + 1).tolist(), len(depths)]):
        if not 0 <= depths[start] <= len(path):
            raise ValueError(
                f"position_ids[{start}] is {depths[start]}, but the path before it has {len(path)} tokens. The pop "
                "mask needs depths in a tree, as `pack` gives them: each tree starts at 0, and no depth is skipped."
            )
        path = np.concatenate([path[: depths[start]], np.arange(start, stop)])
        yield Chain(start, stop, path)


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """How many entries are equal from the start."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class Plan:
    """The chains of a batch, with its rows laid end to end, and how often each operation has used them."""

    def __init__(self, position_ids: torch.Tensor, rows: int, padding_mask: torch.Tensor | None = None) -> None:
        if position_ids.dim() != 2 or (padding_mask is not None and padding_mask.dim() != 2):
            raise ValueError("pop_mask attention takes position_ids, and any attention_mask, of shape (rows, tokens).")
        positions = position_ids.cpu().expand(rows, -1).numpy()
        if positions[:, 0].any():
            raise ValueError("pop_mask attention needs every row of position_ids to start at 0.")
        self.device = position_ids.device
        self.depths = positions.flatten()
        self.chains = list(chains(self.depths))
        self.rows, self.uses = rows, Counter[str]()
        self.picks: torch.Tensor | None = None  # the tokens whose outputs the head reads, if that is known
        self.wanted = np.ones(len(self.depths), dtype=bool)  # a kernel may leave out the other queries
        self._derived: dict[Hashable, Any] = {}
        if padding_mask is not None:
            is_real = padding_mask.cpu().int().numpy().flatten()
            if any((np.diff(is_real[chain.path]) > 0).any() for chain in self.chains):
                raise ValueError("A token would see padding. Pad on the right, or give padding position 0.")

    @cached_property
    def ends(self) -> np.ndarray:
        """For each token, the first one after it that does not see it."""
        ends = np.empty_like(self.depths)
        for chain in self.chains:
            ends[chain.path] = chain.stop
        return ends

    @cached_property
    def parents(self) -> np.ndarray:
        """For each token, the one before it on its path, or -1."""
        parents = np.arange(len(self.depths)) - 1
        for chain in self.chains:
            depth = self.depths[chain.start]
            parents[chain.start] = chain.path[depth - 1] if depth else -1
        return parents

    @cached_property
    def of_last_layer(self) -> "Plan":
        """The plan that wants only the picked queries."""
        if self.picks is None:
            return self
        plan = copy(self)
        plan.wanted, plan._derived = np.isin(np.arange(len(self.depths)), self.picks.cpu().numpy()), {}
        return plan

    def once(self, derive: Callable[..., T], *args: Hashable) -> T:
        """`derive(plan, *args)`, worked out for the first layer that asks and kept for the others."""
        if (derive, args) not in self._derived:
            self._derived[derive, args] = derive(self, *args)
        return self._derived[derive, args]
