"""Tasks of kind `frozenlake`."""

import numpy as np

from ragen_tasks.baselines.table import LOST, WON, Table, tabulate
from ragen_tasks.envs.games.frozenlake.env import MOVES, FrozenLakeEnv, Lake, LakeRules, MapGenerator
from ragen_tasks.envs.games.grids import Cell, GridSpec, GridTask
from ragen_tasks.envs.games.task import MAX_STATES
from ragen_tasks.episode import Instance


class FrozenLakeSpec(GridSpec):
    loss_label = "Fell into a hole"

    env: LakeRules
    generator: MapGenerator = MapGenerator()

    def open(self) -> "FrozenLakeTask":
        return FrozenLakeTask(self)


class FrozenLakeTask(GridTask[FrozenLakeSpec]):
    actions = tuple(MOVES)

    def make_env(self) -> FrozenLakeEnv:
        return FrozenLakeEnv(**dict(self.spec.env))

    def as_it_stands(self, instance: Instance, env: FrozenLakeEnv) -> Instance:
        rows = [list(row.replace("S", "F")) for row in instance["map"]]
        rows[env.position[0]][env.position[1]] = "S"
        return {**instance, "map": list(map("".join, rows))}

    def table(self, instance: Instance) -> Table | None:
        lake, slip, straight = Lake(instance["map"]), self.spec.env.slip, np.eye(len(MOVES))
        slips = (1 - 2 * slip) * straight + slip * (np.roll(straight, 1, axis=1) + np.roll(straight, -1, axis=1))

        def successors(cell: Cell) -> list[Cell | int]:
            after = (lake.move(cell, direction) for direction in MOVES)
            return [{"G": WON, "H": LOST}.get(lake.cells[to], to) for to in after]

        return tabulate(lake.start, successors, slips, self.spec.action_budget, MAX_STATES)
