"""The search for one plan that wins as many instances as it can, without ever looking at them."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ragen_tasks.baselines.table import START, Floats, Table, by_plan

BEAM_CELLS = 500_000  # plans in the beam, times the plays that each is followed through
PLAYS_WITH_SLIPS = 16


def best_blind(tables: Sequence[Table], actions: int) -> tuple[list[int], float]:
    """The best plan that beam search finds, and its exact mean chance. A better plan may exist."""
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
