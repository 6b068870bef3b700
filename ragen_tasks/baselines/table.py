"""A small game as a table of moves, from which the chances of random, open-loop and optimal play follow."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Node = TypeVar("Node", bound=Hashable)

WON, LOST, START = 0, 1, 2
MAX_PLAN_CELLS = 50_000_000  # how many (state, plan) pairs `optimal` will weigh for one turn
BEAM_CELLS = 500_000  # plans in the beam, times the plays that each is followed through
PLAYS_WITH_SLIPS = 16
_PATIENCE = 0.999  # of two equally safe ways, the shorter one wins


class Table(NamedTuple):
    """`moves[s, a]` is the state after action a is carried out in state s. WON and LOST lead to themselves.

    `slips[a, b]` is the chance that choosing a carries out b.
    """

    moves: NDArray[np.int32]
    slips: Floats

    @property
    def certain(self) -> bool:
        return bool((self.slips.diagonal() == 1).all())

    @property
    def won(self) -> Floats:
        return (np.arange(len(self.moves)) == WON).astype(float)

    def backed_up(self, value: Floats) -> Floats:
        """`[s, a]`: the expected `value` of the next state, on choosing a in s."""
        return value[self.moves] @ self.slips.T


def tabulate(
    start: Node, successors: Callable[[Node], Sequence[Node | int]], slips: Floats, depth: int, max_states: int
) -> Table | None:
    """The states within `depth` actions of `start`, or None if there are more than `max_states`.

    `successors` gives WON, LOST or a state for each action.
    """
    index: dict[Hashable, int] = {WON: WON, LOST: LOST, start: START}
    rows, layer = [[WON] * len(slips), [LOST] * len(slips)], [start]
    for _ in range(depth):
        found = []
        for state in layer:
            after = successors(state)
            for successor in after:
                if successor not in index:
                    index[successor] = len(index)
                    found.append(successor)
            rows.append([index[successor] for successor in after])
            if len(index) > max_states:
                return None
        layer = found  # type: ignore[assignment]
    rows += [[LOST] * len(slips)] * len(layer)  # no action is left in these
    return Table(np.array(rows, dtype=np.int32), slips)


def at_random(table: Table, actions: int) -> float:
    """The chance that so many uniformly random actions win."""
    value = table.won
    for _ in range(actions):
        value = table.backed_up(value).mean(axis=1)
    return float(value[START])


def by_plan(table: Table, plan: Sequence[int]) -> float:
    """The chance that these actions win."""
    value = table.won
    for action in reversed(plan):
        value = value[table.moves] @ table.slips[action]
    return float(value[START])


def greedy_plan(table: Table, actions: int) -> list[int]:
    """At most so many actions, each the best for where the player may be by then if it could look afterwards.

    Without chance this is a shortest solution. It ends where the game is won or can no longer be.
    """
    worth, value = [], table.won
    for _ in range(actions):
        worth.append(_PATIENCE * table.backed_up(value))
        worth[-1][WON] = 1
        value = worth[-1].max(axis=1)
    plan: list[int] = []
    belief: np.ndarray = np.zeros(len(value))
    belief[START] = 1
    while worth and (expected := belief[START:] @ worth.pop()[START:]).any():
        plan.append(int(expected.argmax()))
        belief = np.bincount(table.moves.ravel(), np.outer(belief, table.slips[plan[-1]]).ravel(), len(belief))
    return plan


def optimal(table: Table, turns: int, per_turn: int, actions: int) -> float | None:
    """The best chance for a player who sees the state only between turns. None where that is too much to compute.

        V(t, n) = max over lengths k <= min(per_turn, n), and plans of k actions, of E[V(t - 1, n - k)]

    for t turns and n actions left, where V(0, n) = V(t, 0) is 1 in WON and 0 elsewhere.
    """
    if table.certain or per_turn == 1:  # then nothing is lost by not looking
        best = table.won
        for _ in range(actions):
            best = table.backed_up(best).max(axis=1)
        return float(best[START])
    states, choices = table.moves.shape
    longest = min(per_turn, actions)
    if states * choices**longest > MAX_PLAN_CELLS or states**2 * choices ** (longest // 2) > MAX_PLAN_CELLS:
        return None
    plans = _Plans(table)

    @cache
    def value(turns: int, actions: int) -> Floats:
        if actions == 0:
            return table.won
        lengths = range(1, min(per_turn, actions) + 1)
        return np.max([after(k, turns - 1, min(actions - k, (turns - 1) * per_turn)) for k in lengths], axis=0)

    @cache
    def after(length: int, turns: int, actions: int) -> Floats:
        return plans.best(length, value(turns, actions))

    return float(value(turns, actions)[START])


class _Plans:
    """Finds the best of all plans of a length, as the best pair of a first half and a second half."""

    def __init__(self, table: Table) -> None:
        states = np.eye(len(table.moves))
        self._steps = np.einsum("ab,sbt->ast", table.slips, states[table.moves])  # [action, from, to]
        self._products = [states[None]]

    def _all(self, length: int) -> Floats:
        """`[plan, from, to]`: the chances of each plan of this length."""
        while len(self._products) <= length:
            longer = self._products[-1][:, None] @ self._steps
            self._products.append(longer.reshape(-1, *self._steps.shape[1:]))
        return self._products[length]

    def best(self, length: int, value: Floats) -> Floats:
        """For each state, the highest expected `value` after one plan."""
        firsts, seconds = self._all(length // 2), self._all(length - length // 2) @ value
        # Choosing the second half with eyes open bounds a first half. Few can beat the one with the highest bound.
        bounds = firsts @ seconds.max(axis=0)
        best = (firsts[bounds.argmax(axis=0), np.arange(len(value))] @ seconds.T).max(axis=1)
        plan, state = np.nonzero(bounds > best + 1e-12)
        np.maximum.at(best, state, (firsts[plan, state] @ seconds.T).max(axis=1))
        return best


def best_blind(tables: Sequence[Table], actions: int) -> tuple[list[int], float]:
    """The one plan for all tables that wins most often, as far as beam search finds, and its exact mean chance."""
    sizes = [len(table.moves) for table in tables]
    offsets = np.cumsum([0, *sizes[:-1]])
    joined = Table(np.concatenate([t.moves + at for t, at in zip(tables, offsets, strict=True)]), tables[0].slips)
    won = np.concatenate([table.won for table in tables])
    starts = np.repeat(offsets + START, 1 if joined.certain else PLAYS_WITH_SLIPS)

    # A plan so far is ranked by what the rest could win: as a random player, or as a seeing one who tires quickly.
    plans = [_beam(joined, starts, _outlooks(joined, won, actions, focus)) for focus in (None, 0.5, 0.7, 0.85)]
    chances = [fmean(by_plan(table, plan) for table in tables) for plan in plans]
    return plans[int(np.argmax(chances))], max(chances)


def _outlooks(table: Table, won: Floats, actions: int, focus: float | None) -> list[Floats]:
    """For each action of a plan, a value for the states that it leads to."""
    values = [won]
    for _ in range(actions - 1):
        ahead = table.backed_up(values[-1])
        values.append(ahead.mean(axis=1) if focus is None else np.maximum(won, focus * ahead.max(axis=1)))
    return values[::-1]


def _beam(table: Table, starts: np.ndarray, outlooks: Sequence[Floats]) -> list[int]:
    rng, choices = np.random.default_rng(0), len(table.slips)
    plans, states = np.zeros((1, 0), dtype=int), starts[None]  # states[plan, play]
    for outlook in outlooks:
        carried_out = np.array([rng.choice(choices, len(starts), p=chances) for chances in table.slips])
        states = table.moves[states[:, None], carried_out].reshape(-1, len(starts))
        plans = np.column_stack([np.repeat(plans, choices, axis=0), np.tile(np.arange(choices), len(plans))])
        # Plans of equal worth have nearly always led to equal states, and one of them is enough.
        _, ranked = np.unique(-outlook[states].sum(axis=1), return_index=True)
        kept = ranked[: max(BEAM_CELLS // len(starts), 16)]
        plans, states = plans[kept], states[kept]
    return [int(action) for action in plans[0]]
