"""Token-level advantages, as pure functions on arrays.

    A[e, token] = A_outcome[e, token] + credit[e][action of that token]

`e` counts episodes, `a` an episode's actions, and `groups[e]` names the instance that episode e played.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ragen_tasks.metrics import TOLERANCE, standardised

Floats = NDArray[np.float64]

#: An episode's process rewards: for each kind, one entry an action. None where the kind does not apply to it.
ProcessRewards = Mapping[str, Sequence[float | None]]


def members(groups: Sequence[str]) -> dict[str, list[int]]:
    """The episodes of each group, with the groups in the order of their names."""
    rows = defaultdict(list)
    for row, group in enumerate(groups):
        rows[group].append(row)
    return dict(sorted(rows.items()))


def group_moments(rewards: ArrayLike, groups: Sequence[str], ddof: int = 0) -> tuple[Floats, Floats]:
    """For each episode, its group's mean and standard deviation. That is exactly 0 where all rewards are equal."""
    values = np.asarray(rewards, dtype=float)
    assert values.shape == (len(groups),)
    mean, std = np.zeros_like(values), np.zeros_like(values)
    for rows in members(groups).values():
        own = np.sort(values[rows])  # so that the order of rows cannot change the rounding
        mean[rows] = own.mean()
        if own[-1] - own[0] > TOLERANCE:
            std[rows] = own.std(ddof=ddof)
    return mean, std


def outcome_advantages(outcomes: ArrayLike, groups: Sequence[str], by_std: bool = True) -> Floats:
    """GRPO's (r - mean) / (std + 1e-6), with the sample deviation (Shao et al., 2024), or r - mean alone.

    A group of one or of equal rewards gets 0, where verl's gives the raw reward or magnified rounding errors.
    """
    values = np.asarray(outcomes, dtype=float)
    assert values.shape == (len(groups),)
    advantages = np.zeros_like(values)
    for rows in members(groups).values():
        advantages[rows] = standardised(values[rows].tolist(), by_std)
    return advantages


def gae(rewards: ArrayLike, values: ArrayLike, gamma: float, lam: float) -> Floats:
    """A[t] = d[t] + gamma * lam * A[t + 1], where d[t] = r[t] + gamma * V[t + 1] - V[t] (Schulman et al., 2016).

    Both A and V are 0 after the last entry.
    """
    own = np.asarray(values, dtype=float)
    assert own.shape == np.shape(rewards)
    deltas = np.asarray(rewards) + gamma * np.append(own[1:], 0.0) - own
    return np.array(list(accumulate(deltas[::-1].tolist(), lambda later, delta: delta + gamma * lam * later)))[::-1]


def bi_level_gae(
    turn_rewards: ArrayLike,
    lengths: Sequence[int],
    token_rewards: ArrayLike,
    values: ArrayLike,
    gamma: float,
    lam: float,
    turn_gamma: float,
) -> Floats:
    """StarPO's two levels (Wang et al., 2025), over one episode's sampled tokens. Turn a has `lengths[a]` of them.

    GAE over the turns' last tokens gives each turn a return. That ends a GAE over the turn's own tokens, which may
    have rewards of their own, such as KL penalties. Turns are known by their lengths, so one that paid 0 counts.

    >>> bi_level_gae([0, 8], [2, 1], [0, 0, 0], [1, 2, 3], gamma=1, lam=1, turn_gamma=0.5).tolist()
    [3.0, 2.0, 5.0]
    """
    own, rewards, ends = np.asarray(values, dtype=float), np.array(token_rewards, dtype=float), np.cumsum(lengths)
    assert own.shape == rewards.shape == (ends[-1],) and min(lengths) > 0
    rewards[ends - 1] += gae(turn_rewards, own[ends - 1], turn_gamma, lam) + own[ends - 1]
    turns = zip(np.split(rewards, ends[:-1]), np.split(own, ends[:-1]), strict=True)
    return np.concatenate([gae(*turn, gamma, lam) for turn in turns])


def whitened(advantages: Sequence[Floats]) -> list[Floats]:
    """With mean 0 and variance 1 over all episodes' tokens, as verl does it after its own GAE."""
    every = np.concatenate(advantages)
    mean, scale = every.mean(), np.sqrt(every.var(ddof=min(1, len(every) - 1)) + 1e-8)
    return [(own - mean) / scale for own in advantages]


def process_credit(
    rewards: Sequence[ProcessRewards],
    actions: Sequence[int],
    groups: Sequence[str],
    weights: Mapping[str, float],
    limit: float,
) -> list[Floats]:
    """How each action compares with others of its kind. Episode e has `actions[e]` actions.

        credit[e][a] = sum over kinds k of w[k] * (r[e][k][a] - baseline[k])

    A kind's baseline is its mean over the group's actions. Where only one of a group's episodes has that kind, there
    is no other to compare with, and it is the mean over the batch. An episode's positive credits add up to at most
    `limit`, and so do its negative ones.

    >>> searches = [{"retrieval": [1.0, None]}, {"retrieval": [0.5, 0.0, None]}]
    >>> [credit.tolist() for credit in process_credit(searches, [2, 3], "qq", {"retrieval": 0.2}, limit=0.5)]
    [[0.1, 0.0], [0.0, -0.1, 0.0]]
    """
    assert len(rewards) == len(actions) == len(groups)
    credits = [np.zeros(count) for count in actions]
    for kind, weight in weights.items():
        values = {row: np.array(own[kind], dtype=float) for row, own in enumerate(rewards) if kind in own}
        values = {row: own for row, own in values.items() if not np.isnan(own).all()}
        if not values:
            continue
        batch_mean = _mean(list(values.values()))
        for rows in members(groups).values():
            earners = [row for row in rows if row in values]
            baseline = _mean([values[row] for row in earners]) if len(earners) > 1 else batch_mean
            for row in earners:
                assert values[row].shape == credits[row].shape
                credits[row] += weight * _without_rounding(values[row] - baseline)
    return [_bounded(credit.clip(min=0), limit) - _bounded((-credit).clip(min=0), limit) for credit in credits]


def levelled(
    credits: Sequence[Floats], lengths: Sequence[Sequence[int]], worth: ArrayLike, groups: Sequence[str], limit: float
) -> list[Floats]:
    """Shift each episode's credits, so that their mean over its tokens is its `worth` less the best in its group.

    That mean depends on no length and is never positive, so more tokens raise neither it nor the sum. The credits
    only move advantage between an episode's actions, by at most `limit` / 2 a token.

    >>> [own.tolist() for own in levelled([np.array([0.5, 0]), np.zeros(1)], [[1, 3], [2]], [1, 0.75], "qq", limit=1)]
    [[0.375, -0.125], [-0.25]]
    """
    values = np.asarray(worth, dtype=float)
    assert len(credits) == len(lengths) == len(values) == len(groups)
    best = {group: values[rows].max() for group, rows in members(groups).items()}
    shifted = []
    for credit, tokens, value, group in zip(credits, lengths, values, groups, strict=True):
        moved = credit - np.dot(credit, tokens) / max(sum(tokens), 1)
        if (largest := np.abs(moved).max(initial=0)) > limit / 2:
            moved *= limit / 2 / largest
        shifted.append(_without_rounding(moved + value - best[group]))
    return shifted


def within_budget(process: ArrayLike, budget: float) -> Floats:
    """Equation 7 of AgenticRAG-R1: where an episode's process rewards sum to R > B, each is multiplied by B / R.

    >>> within_budget([1.0, 3.0], budget=2).tolist(), within_budget([1.0, 0.5], budget=2).tolist()
    ([0.5, 1.5], [1.0, 0.5])
    """
    return _bounded(np.asarray(process, dtype=float), budget)


def token_reward_advantages(
    outcomes: ArrayLike,
    process: Sequence[Floats],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[str],
    by_std: bool = True,
) -> tuple[Floats, list[Floats]]:
    """AgenticRAG-R1's token rewards (its equation 1), standardised over all sampled tokens of a group.

        r[e, token] = outcomes[e] + process[e][action of that token]
        A[e, token] = (r[e, token] - mean) / (population std + 1e-6)

    A is given as two parts that add up to it: the outcome's for each episode, and the process's for each action.
    Action a of episode e has `lengths[e][a]` tokens.
    """
    values = np.asarray(outcomes, dtype=float)
    assert len(values) == len(process) == len(lengths) == len(groups)
    outcome_part, process_part = np.zeros_like(values), [np.zeros(len(own)) for own in process]
    for rows in members(groups).values():
        outcome_tokens = np.concatenate([np.full(sum(lengths[row]), values[row]) for row in rows])
        process_tokens = np.concatenate([np.repeat(process[row], lengths[row]) for row in rows])
        std = (outcome_tokens + process_tokens).std()
        if std <= TOLERANCE:
            continue
        scale = std + 1e-6 if by_std else 1.0
        for row in rows:
            outcome_part[row] = _without_rounding(values[row] - outcome_tokens.mean()) / scale
            process_part[row] = _without_rounding(process[row] - process_tokens.mean()) / scale
    return outcome_part, process_part


def step_advantages(
    rewards: Sequence[Sequence[float]],
    states: Sequence[Sequence[Hashable]],
    groups: Sequence[str],
    gamma: float,
    by_std: bool = True,
) -> list[Floats]:
    """GiGPO's advantage of each step (Feng et al., 2025). Step t of episode e began in `states[e][t]`.

        G[e][t] = rewards[e][t] + gamma * G[e][t + 1]
        A[e][t] = G[e][t] - mean of G over all of the group's steps that began in the same state, at whatever turn

    With `by_std` that is divided by their sample deviation + 1e-6. A state that was met once gives 0.

    >>> [own.tolist() for own in step_advantages([[0, 8], [2]], ["ab", "a"], "qq", gamma=0.5, by_std=False)]
    [[1.0, 0.0], [-1.0]]
    """
    assert len(rewards) == len(states) == len(groups)
    returns = [gae(own, np.zeros(len(own)), gamma, lam=1) for own in rewards]
    steps_from = defaultdict(list)
    for row, group in enumerate(groups):
        assert len(states[row]) == len(rewards[row])
        for step, state in enumerate(states[row]):
            steps_from[group, state].append((row, step))
    advantages = [np.zeros(len(own)) for own in rewards]
    for steps in steps_from.values():
        relative = standardised([float(returns[row][step]) for row, step in steps], by_std)
        for (row, step), value in zip(steps, relative, strict=True):
            advantages[row][step] = value
    return advantages


def on_tokens(
    credit: ArrayLike, lengths: Sequence[int], sampled: ArrayLike, places: Sequence[int] | None = None
) -> Floats:
    """Give each token its action's credit. Action a is the next `lengths[a]` tokens at which `sampled` is true.

    Where the actions are not in that order, `places` lists their tokens' places, action after action.

    >>> on_tokens([0.5, -1.0], [2, 1], [1, 1, 0, 0, 1]).tolist()
    [0.5, 0.5, 0.0, 0.0, -1.0]
    >>> on_tokens([0.5, -1.0], [2, 1], [1, 0, 1, 1], places=[2, 3, 0]).tolist()
    [-1.0, 0.0, 0.5, 0.5]
    """
    mask = np.asarray(sampled, dtype=bool)
    if sum(lengths) != mask.sum():
        raise ValueError(f"A row's actions have {sum(lengths)} tokens, but {mask.sum()} of its tokens carry loss.")
    tokens = np.zeros(mask.shape)
    by_token = np.repeat(np.asarray(credit, dtype=float), np.asarray(lengths, dtype=int))
    tokens[mask if places is None else list(places)] = by_token
    return tokens


def _without_rounding(differences: ArrayLike) -> Floats:
    return np.where(np.abs(differences) > TOLERANCE, differences, 0.0)


def _mean(values: list[Floats]) -> float:
    return float(np.nanmean(np.sort(np.concatenate(values))))


def _bounded(sizes: Floats, limit: float) -> Floats:
    return sizes * (limit / sizes.sum()) if sizes.sum() > limit else sizes
