"""Tasks of kind `frozenlake`."""

import numpy as np

from ragen_tasks.baselines.table import LOST, WON, Table, tabulate
from ragen_tasks.envs.games.frozenlake.env import MOVES, FrozenLakeEnv, LakeRules, MapGenerator
from ragen_tasks.envs.games.grids import Cell, GridSpec, GridTask
from ragen_tasks.envs.games.task import MAX_STATES


class FrozenLakeSpec(GridSpec):
    about = "The model crosses a grid with holes, where a move may slip sideways. Success is reaching the goal."
    loss_label = "Fell into a hole"

    env: LakeRules
    generator: MapGenerator = MapGenerator()

    def open(self) -> "FrozenLakeTask":
        return FrozenLakeTask(self)


class FrozenLakeTask(GridTask[FrozenLakeSpec]):
    actions = tuple(MOVES)

    def make_env(self) -> FrozenLakeEnv:
        return FrozenLakeEnv(**dict(self.spec.env))

    def table(self, env: FrozenLakeEnv) -> Table | None:
        lake, slip, straight = env.lake, self.spec.env.slip, np.eye(len(MOVES))
        slips = (1 - 2 * slip) * straight + slip * (np.roll(straight, 1, axis=1) + np.roll(straight, -1, axis=1))

        def successors(cell: Cell) -> list[Cell | int]:
            after = (lake.move(cell, direction) for direction in MOVES)
            return [{"G": WON, "H": LOST}.get(lake.cells[to], to) for to in after]

        return tabulate(env.position, successors, slips, self.spec.action_budget, MAX_STATES)
