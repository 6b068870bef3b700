"""Choosing the part of a batch that is trained on, as pure functions on arrays.

Every array has one entry an episode, and `groups[e]` names the instance that episode e played. A score is the same
for all of a group's episodes unless its function says otherwise. Equal scores are ranked by their groups' names.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from verl_ext.algorithms.advantages import TOLERANCE, Floats, group_moments, members


def upper_bound(rewards: ArrayLike, groups: Sequence[str], k: float) -> Floats:
    """mean + k * std, with the population deviation, as in the code of AgenticRAG-R1's authors."""
    mean, std = group_moments(rewards, groups)
    return mean + k * std


def trajectory_score(rewards: ArrayLike, groups: Sequence[str]) -> Floats:
    """variance * r + mean, for each single episode, with the population variance: AgenticRAG-R1's equation 8."""
    mean, std = group_moments(rewards, groups)
    return std**2 * np.asarray(rewards) + mean


def spread(rewards: ArrayLike, groups: Sequence[str]) -> Floats:
    """The sample deviation, as in StarPO-S (Wang et al., 2025)."""
    return group_moments(rewards, groups, ddof=1)[1]


def information(outcomes: ArrayLike, credited: ArrayLike, groups: Sequence[str]) -> NDArray[np.int_]:
    """2 where a group's outcomes differ, 1 where it only has an episode with process credit, and otherwise 0."""
    return np.where(spread(outcomes, groups) > 0, 2, group_moments(credited, groups)[0] > 0)


def top_p_count(spreads: ArrayLike, groups: Sequence[str], p: float) -> int:
    """The fewest groups whose spreads add up to p * total - 0.01, as in RAGEN-2's linear top-p. It may be none."""
    reached = np.concatenate([[0.0], _largest_first(spreads, groups).cumsum()])
    return int(np.searchsorted(reached, p * reached[-1] - 0.01))


def softmax_top_p_count(spreads: ArrayLike, groups: Sequence[str], p: float) -> int:
    """The fewest groups whose shares of softmax(spreads) add up to p, as in RAGEN-2's main table. At least one.

    >>> softmax_top_p_count(np.log([6, 3, 1]), "abc", 0.9), softmax_top_p_count(np.log([6, 3, 1]), "abc", 0.91)
    (2, 3)
    """
    ranked = _largest_first(spreads, groups)
    weights = np.exp(ranked - ranked[0])
    return 1 + int(np.searchsorted(weights.cumsum() / weights.sum(), p - TOLERANCE))


def on_one_scale(rewards: ArrayLike, tasks: Sequence[str]) -> Floats:
    """Divide each task's rewards by their largest size, if that is above 1. So no small difference is magnified.

    >>> on_one_scale([10, -5, 0.05, 0], "aabb").tolist()
    [1.0, -0.5, 0.05, 0.0]
    """
    scaled = np.array(rewards, dtype=float)
    for rows in members(tasks).values():
        scaled[rows] /= max(np.abs(scaled[rows]).max(), 1)
    return scaled


def whole_batches(count: float, size: int) -> int:
    """`count`, rounded up to a multiple of `size`, and at least `size`."""
    return size * max(1, math.ceil(count / size - TOLERANCE))


def best_groups(scores: Sequence[ArrayLike], groups: Sequence[str], count: int) -> NDArray[np.bool_]:
    """True for the episodes of the `count` best groups. Each later array of scores breaks the ties that are left.

    >>> best_groups([[0, 0, 1, 1, 1, 1], [9, 9, 2, 2, 3, 3]], "aabbcc", 1).tolist()
    [False, False, False, False, True, True]
    """
    table = np.array(scores, dtype=float)
    assert table.shape == (len(scores), len(groups))
    kept = np.zeros(len(groups), dtype=bool)
    for rows in sorted(members(groups).values(), key=lambda rows: tuple(-table[:, rows[0]]))[:count]:
        kept[rows] = True
    return kept


def best_episodes(scores: ArrayLike, groups: Sequence[str], count: int) -> NDArray[np.bool_]:
    """True for the `count` best episodes. Of two equal ones in a group, the earlier is better."""
    kept = np.zeros(len(groups), dtype=bool)
    kept[np.lexsort((np.array(list(groups)), -np.asarray(scores, dtype=float)))[:count]] = True
    return kept


def _largest_first(scores: ArrayLike, groups: Sequence[str]) -> Floats:
    """One score a group."""
    return np.sort([np.asarray(scores)[rows[0]] for rows in members(groups).values()])[::-1]
