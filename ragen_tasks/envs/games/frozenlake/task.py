"""Tasks of kind `frozenlake`."""

from collections.abc import Iterable, Iterator

import numpy as np

from ragen_tasks.baselines.table import LOST, WON, Table, tabulate
from ragen_tasks.envs.games.frozenlake.env import MOVES, FrozenLakeEnv, Lake, LakeRules, MapGenerator
from ragen_tasks.envs.games.grid_task import GridSpec, GridTask
from ragen_tasks.envs.games.grids import Cell
from ragen_tasks.envs.games.instances import Rows
from ragen_tasks.envs.games.tabular_task import MAX_STATES
from ragen_tasks.episode import Instance
from ragen_tasks.settings.keys import Trait, key


class FrozenLakeSpec(GridSpec):
    loss_label = "Fell into a hole"

    env: LakeRules
    generator: MapGenerator = key("Makes the training instances", Trait.UNRANKED, default=MapGenerator())

    def open(self) -> "FrozenLakeTask":
        return FrozenLakeTask(self)


class FrozenLakeTask(GridTask[FrozenLakeSpec]):
    actions = tuple(MOVES)
    grid_key = "map"

    def make_env(self) -> FrozenLakeEnv:
        return FrozenLakeEnv(**dict(self.spec.env))

    def _generate(self, first_seed: int, avoid: Iterable[Rows]) -> Iterator[tuple[int, Rows]]:
        return self.spec.generator.maps(first_seed, avoid)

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
