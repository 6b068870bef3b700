"""Tasks of kind `sokoban`."""

from pathlib import Path

import numpy as np

from ragen_tasks.baselines.table import LOST, WON, Table, tabulate
from ragen_tasks.envs.games.grids import GridSpec, GridTask
from ragen_tasks.envs.games.sokoban.board import MOVES, Position, Room
from ragen_tasks.envs.games.sokoban.env import SokobanEnv, Symbols
from ragen_tasks.envs.games.sokoban.generator import BoardGenerator
from ragen_tasks.envs.games.sokoban.xsb import read_levels
from ragen_tasks.envs.games.task import MAX_STATES
from ragen_tasks.episode import Instance, Split
from ragen_tasks.settings.keys import Settings, Trait, key


class SokobanSettings(Settings):
    """The keys under `env`."""

    levels: Path | None = key("An XSB or .slc file, in place of `instances`", Trait.PATH, Trait.RESUMABLE, default=None)
    symbols: Symbols = key("The character of each kind of cell", default=Symbols())
    coordinates: bool = key("Also list the positions of targets, boxes and player", default=False)


class SokobanSpec(GridSpec):
    about = "The model pushes boxes on a grid, and cannot pull them. Success is every box on a target."

    env: SokobanSettings
    generator: BoardGenerator = BoardGenerator()

    def open(self) -> "SokobanTask":
        return SokobanTask(self)

    def brings_validation_set(self) -> bool:
        return self.env.levels is not None


class SokobanTask(GridTask[SokobanSpec]):
    actions = tuple(MOVES)

    def make_env(self) -> SokobanEnv:
        return SokobanEnv(dict(self.spec.env.symbols), self.spec.env.coordinates)

    def instances(self, split: Split) -> list[Instance]:
        levels = self.spec.env.levels
        return self.read_instances(levels) if levels and split == "validation" else super().instances(split)

    def grade(self, instance: Instance) -> str | None:
        return instance.get("grade")

    def read_instances(self, path: Path) -> list[Instance]:
        numbered = enumerate(read_levels(path), start=1)
        return [{"id": f"{path.stem}-{number}", "seed": number, "board": rows} for number, rows in numbered]

    def table(self, env: SokobanEnv) -> Table | None:
        room = Room(env.board.floor, env.board.targets)
        targets, dead = room.targets, room.dead

        def successors(position: Position) -> list[Position | int]:
            return [WON if p[1] == targets else LOST if p[1] & dead else p for p in room.moves(position)]

        return tabulate(room.position(env.board), successors, np.eye(len(MOVES)), self.spec.action_budget, MAX_STATES)
