"""From packed rows to the inputs of forward passes.

Both layouts take rows laid end to end, and the sorted indices of the tokens whose outputs are wanted. They leave out
what no wanted token sees, and compute equal contexts once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from verl_ext.popmask.families import decoder_of
from verl_ext.popmask.plan import chains, common_prefix


class Layout(NamedTuple):
    inputs: dict[str, torch.Tensor]  # the model's keyword arguments
    picks: torch.Tensor  # where each wanted token stands in the flattened inputs

    @property
    def tokens(self) -> int:
        """How many the pass computes, with any padding."""
        return self.inputs["input_ids"].numel()

    def to(self, device: torch.device | str) -> "Layout":
        return Layout({name: tensor.to(device) for name, tensor in self.inputs.items()}, self.picks.to(device))


def merged(ids: np.ndarray, depths: np.ndarray, wanted: np.ndarray) -> Layout:
    """For pop_mask attention: one row in which every common prefix, such as a group's prompt, stands once.

    >>> inputs, picks = merged(np.array([7, 8, 1, 7, 8, 2, 3]), np.array([0, 1, 2, 0, 1, 2, 3]), np.array([2, 4, 5]))
    >>> inputs["input_ids"].tolist(), inputs["position_ids"].tolist(), picks.tolist()
    ([[7, 8, 1, 2]], [[0, 1, 2, 2]], [2, 1, 3])
    """
    places = np.empty(len(ids), dtype=np.int64)
    parts, size, previous = [], 0, np.arange(0)
    for path in _sorted_paths(ids, depths, wanted):
        shared = common_prefix(ids[previous], ids[path])
        places[path] = np.concatenate([places[previous[:shared]], np.arange(size, size + len(path) - shared)])
        parts.append(path[shared:])
        size, previous = size + len(path) - shared, path
    kept = np.concatenate(parts)
    inputs = {"input_ids": torch.from_numpy(ids[kept])[None], "position_ids": torch.from_numpy(depths[kept])[None]}
    return Layout(inputs, torch.from_numpy(places[wanted]))


def replayed(ids: np.ndarray, depths: np.ndarray, wanted: np.ndarray) -> Layout:
    """For any causal model: each path from a root to a leaf as a row of its own, padded on the right.

    Paths laid end to end would leak into each other through recurrent layers. Padding on the right needs no mask.
    """
    paths = _sorted_paths(ids, depths, wanted)
    width = max(map(len, paths))
    places = np.empty(len(ids), dtype=np.int64)
    rows: list[np.ndarray] = []
    for path in reversed(paths):  # so that a path comes just after one that continues it
        if not rows or common_prefix(rows[-1], ids[path]) < len(path):
            rows.append(ids[path])
        places[path] = (len(rows) - 1) * width + np.arange(len(path))
    padded = np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])
    return Layout({"input_ids": torch.from_numpy(padded)}, torch.from_numpy(places[wanted]))


def cut(ids: np.ndarray, depths: np.ndarray, wanted: np.ndarray, budget: int, replays: bool) -> list[np.ndarray]:
    """Deal the wanted tokens to passes whose layouts hold at most `budget` tokens, or the longest context if more.

    Gives the sorted indices into `wanted` of each pass. A pass repeats the ancestors that it needs. Here two branches
    share 7 8, and a third shares only the 7, so the cut falls before the third:

    >>> ids, depths = np.array([7, 8, 1, 2, 3, 4]), np.array([0, 1, 2, 2, 1, 2])
    >>> [part.tolist() for part in cut(ids, depths, np.array([2, 3, 5]), budget=5, replays=False)]
    [[0, 1], [2]]
    """
    if not len(wanted):
        return []
    members, sizes, previous = [], [], ids[:0]
    for path, own in _paths(ids, depths, wanted):
        # Even where paths are equal, each has logits of its own.
        sizes.append((len(path), min(common_prefix(previous, ids[path]), len(path) - len(own))))
        members.append(own)
        previous = ids[path]
    lengths, shared = np.array(sizes).T
    limit = max(budget, int(lengths.max()))
    parts = _by_length(lengths, limit) if replays else _with_fewest_repeats(lengths, shared, limit)
    return [np.sort(np.concatenate([members[path] for path in part])) for part in parts]


def _by_length(lengths: np.ndarray, limit: int) -> list[list[int]]:
    """Batches of paths, each padded to its first and longest."""
    parts: list[list[int]] = []
    for path in np.argsort(-lengths, kind="stable").tolist():
        if not parts or (len(parts[-1]) + 1) * lengths[parts[-1][0]] > limit:
            parts.append([])
        parts[-1].append(path)
    return parts


def _with_fewest_repeats(lengths: np.ndarray, shared: np.ndarray, limit: int) -> list[list[int]]:
    """Runs of consecutive paths. A run that starts at path i repeats the `shared[i]` tokens of the path before."""
    added = np.concatenate([[0], (lengths - shared).cumsum()])
    repeats, starts = np.zeros(len(added)), [0]  # of the best cuts of the paths before each, and their last run
    for stop in range(1, len(added)):
        runs = np.arange(np.searchsorted(added, added[stop] - limit), stop)
        runs = runs[shared[runs] + added[stop] - added[runs] <= limit]
        costs = repeats[runs] + shared[runs] + 1 / len(added)  # of equals, the fewest passes
        starts.append(runs[costs.argmin()])
        repeats[stop] = costs.min()
    stops = [len(lengths)]
    while stops[0]:
        stops.insert(0, starts[stops[0]])
    return [list(range(start, stop)) for start, stop in pairwise(stops)]


def _paths(ids: np.ndarray, depths: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The path to the last wanted token of each chain, and the indices into `wanted` of that chain's own.

    Trees come in the order of their first chains, so that those with a common prompt meet.
    """
    roots = np.append(np.flatnonzero(depths == 0), len(depths))
    trees = [slice(*roots[tree : tree + 2]) for tree in np.unique(np.searchsorted(roots, wanted, side="right") - 1)]
    for tree in sorted(trees, key=lambda tree: ids[tree][: next(chains(depths[tree])).stop].tobytes()):
        for chain in chains(depths[tree]):
            first, after = np.searchsorted(wanted, [tree.start + chain.start, tree.start + chain.stop])
            if first < after:
                yield tree.start + chain.path[: depths[wanted[after - 1]] + 1], np.arange(first, after)


def _sorted_paths(ids: np.ndarray, depths: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    """Sorted by their tokens, they walk one tree depth first."""
    return sorted((path for path, _ in _paths(ids, depths, wanted)), key=lambda path: ids[path].tobytes())


@contextmanager
def picking(model: Any, picks: torch.Tensor) -> Iterator[None]:
    """Within this, the model's head gets only the picked tokens, as one row. A guarded model's last layer does too.

    `logits_to_keep` would not do: it takes the same columns of every row, and critics and verl's forwards ignore it.
    """
    picked = False

    def tell_plan(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if (plan := kwargs.get("pop_mask_plan")) is not None and plan.rows == 1:
            plan.picks = picks.unique()

    def pick(_: torch.nn.Module, args: Any, output: Any) -> None:
        nonlocal picked
        output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, picks)[None]
        picked = True

    decoder = decoder_of(model)
    with decoder.register_forward_pre_hook(tell_plan, with_kwargs=True), decoder.register_forward_hook(pick):
        yield
    if not picked:
        raise RuntimeError(f"{type(model).__name__} is not supported: its forward pass bypasses its decoder.")


def picked_logits(model: Any, layout: Layout) -> torch.Tensor:
    """A plain model's logits for the wanted tokens."""
    layout = layout.to(model.device)
    with picking(model, layout.picks):
        return model(**layout.inputs, use_cache=False).logits.squeeze(0)
