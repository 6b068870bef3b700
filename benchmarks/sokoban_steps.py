"""Steps a second of `ragen/Sokoban-v0` against Gymnasium's `FrozenLake-v1`, in CPU time.

    python benchmarks/sokoban_steps.py

Both come from `gymnasium.make` and take random actions. An episode is reset when it ends or after 10 steps, the
paper's limit. Sokoban goes round the 256 validation boards, and draws its board as text at every step.
"""

import itertools
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import gymnasium

from ragen_tasks.envs.games.grids import shipped_instances
from ragen_tasks.envs.games.sokoban.board import MOVES

STEPS, EPISODE_STEPS, REPEATS = 20_000, 10, 9


def rate(env: gymnasium.Env, actions: Sequence[Any], options: Sequence[Any]) -> float:
    chosen, resets, left = random.Random(0).choices(actions, k=STEPS), itertools.cycle(options), 0
    start = time.process_time()
    for action in chosen:
        if not left:
            env.reset(options=next(resets))
            left = EPISODE_STEPS
        left = 0 if env.step(action)[2] else left - 1
    return STEPS / (time.process_time() - start)


def main() -> None:
    boards = [{"instance": row} for row in shipped_instances("sokoban_val")]
    sokoban, lake = gymnasium.make("ragen/Sokoban-v0"), gymnasium.make("FrozenLake-v1")
    pairs = [(rate(sokoban, list(MOVES), boards), rate(lake, range(4), [None])) for _ in range(REPEATS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"Sokoban {ours:,.0f} steps a second, FrozenLake-v1 {theirs:,.0f}: {ours / theirs:.2f} of its rate")


if __name__ == "__main__":
    main()
