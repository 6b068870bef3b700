"""From packed rows to the inputs of one forward pass.

Both layouts take rows laid end to end, and the sorted indices of the tokens whose outputs are wanted. They leave out
what no wanted token sees, and compute equal contexts once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from verl_ext.popmask.plan import chains, common_prefix


class Layout(NamedTuple):
    inputs: dict[str, torch.Tensor]  # the model's keyword arguments
    picks: torch.Tensor  # where each wanted token stands in the flattened inputs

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


def _sorted_paths(ids: np.ndarray, depths: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    """The path to the last wanted token of each chain. Sorted by their tokens, they walk one tree depth first."""
    paths = []
    for chain in chains(depths):
        first, after = np.searchsorted(wanted, [chain.start, chain.stop])
        if first < after:
            paths.append(chain.path[: depths[wanted[after - 1]] + 1])
    return sorted(paths, key=lambda path: ids[path].tobytes())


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

    decoder = model.base_model
    with decoder.register_forward_pre_hook(tell_plan, with_kwargs=True), decoder.register_forward_hook(pick):
        yield
    if not picked:
        raise RuntimeError(f"{type(model).__name__} is not supported: its forward pass bypasses its `base_model`.")


def picked_logits(model: Any, layout: Layout) -> torch.Tensor:
    """A plain model's logits for the wanted tokens."""
    layout = layout.to(model.device)
    with picking(model, layout.picks):
        return model(**layout.inputs, use_cache=False).logits.squeeze(0)
