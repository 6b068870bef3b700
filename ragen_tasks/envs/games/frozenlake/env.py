"""FrozenLake, with the rules and symbols of the RAGEN benchmark."""

import random
from collections.abc import Sequence
from typing import Any

from ragen_tasks.envs.games.grids import MAX_SIDE, Cell, Grid, GridGenerator, reachable, with_coordinates
from ragen_tasks.envs.games.words import WordEnv
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings, key

#: In cyclic order: a slip carries out the action before or after the chosen one.
MOVES = {"Left": (0, -1), "Down": (1, 0), "Right": (0, 1), "Up": (-1, 0)}

_SYMBOLS = {"S": "_", "F": "_", "H": "O", "G": "G"}
_PLAYER_ON = {"S": "P", "F": "P", "H": "X", "G": "√"}
_LEGEND = "P you, _ ice, O hole, G goal, X you in a hole, √ you on the goal"


class Lake:
    """A map: S is the start, F ice, H a hole and G the goal."""

    def __init__(self, rows: Sequence[str]) -> None:
        if isinstance(rows, str) or len(set(map(len, rows))) != 1 or max(len(rows), len(rows[0])) > MAX_SIDE:
            raise InputError(f"A FrozenLake map is a list of 1 to {MAX_SIDE} equal rows of up to {MAX_SIDE} cells.")
        self.rows = rows
        self.cells = {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
        if not set(self.cells.values()) <= set(_SYMBOLS) or len(self.where("S")) != 1 or not self.where("G"):
            raise InputError(f"A FrozenLake map needs one S, a G, and otherwise only F and H. This is {list(rows)}.")
        [self.start] = self.where("S")

    def where(self, marks: str) -> list[Cell]:
        return [cell for cell, mark in self.cells.items() if mark in marks]

    def move(self, cell: Cell, direction: str) -> Cell:
        down, right = MOVES[direction]
        ahead = (cell[0] + down, cell[1] + right)
        return ahead if ahead in self.cells else cell


class LakeRules(Settings):
    slippery: bool = key("A move may go to either side of the intended one", default=True)
    grip: float = key("On slippery ice, the probability of moving as intended", default=1 / 3, ge=0, le=1)
    coordinates: bool = key("Also list the positions of goal, holes and player", default=False)

    @property
    def slip(self) -> float:
        """The chance of sliding to one given side."""
        return (1 - self.grip) / 2 if self.slippery else 0.0

    def in_words(self) -> str:
        if not self.slip:
            return "The ice is firm: you always move as you intend."
        return f"The ice is slippery: {self.grip:.0%} of moves go as you intend, and the rest to either side of that."


class FrozenLakeEnv(WordEnv):
    """Cross the ice to the goal.

    Actions: Left, Down, Right, Up. On `slippery` ice a move goes as intended with chance `grip`, and else to either
    side. A move off the edge stays in place.

    Observation: the map, one row a line, and with `coordinates` where things are. `info["legend"]` explains the symbols
    after a reset.

    Rewards: 1 for reaching the goal, else 0.

    Ending: in a hole, or on the goal, which sets `info["success"]`.

    Reset: `options={"instance": {"map": ROWS}}` plays that map. Otherwise the seed makes a training map. The seed
    also decides the slips, as in the reference.
    """

    def __init__(self, render_mode: str | None = None, **rules: Any) -> None:
        self._rules = LakeRules.parse(rules, "FrozenLake")
        super().__init__(MOVES, "√", render_mode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        draw = self.np_random.random()  # the reference spends its first draw on the start cell, of which there is one
        instance = self._instance(options, "map") or next(MapGenerator().instances(int(draw * 2**53)))
        self.lake = Lake(instance["map"])
        self.position = self.lake.start
        return self.render(), {"success": False, "legend": _LEGEND, "rules": self._rules.in_words()}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        directions, before = list(MOVES), self.position
        chosen, draw = directions.index(self._word(action)), self.np_random.random()
        slip = (draw >= 1 - self._rules.slip) - (draw < self._rules.slip)
        self.position = self.lake.move(before, directions[(chosen + slip) % 4])
        mark = self.lake.cells[self.position]
        info = {"success": mark == "G", "effective": self.position != before}
        return self.render(), float(mark == "G"), mark in "GH", False, info

    def render(self) -> Any:
        grid = "\n".join(
            "".join((_PLAYER_ON if (r, c) == self.position else _SYMBOLS)[mark] for c, mark in enumerate(row))
            for r, row in enumerate(self.lake.rows)
        )
        if not self._rules.coordinates:
            return grid
        places = {"Goal": self.lake.where("G"), "Holes": self.lake.where("H"), "You": [self.position]}
        return with_coordinates(grid, places)


class MapGenerator(GridGenerator):
    """Square maps with a way from the start to the goal."""

    game, grid_key = "frozenlake", "map"

    size: int = key("Cells on each side", default=4, ge=2, le=MAX_SIDE)
    ice: float = key("The probability that a cell is no hole", default=0.8, gt=0, le=1)

    def generate(self, seed: int) -> Grid | None:
        """The seed's map, unless holes cut its goal off."""
        rng, size = random.Random(seed), self.size
        marks = ["F" if rng.random() < self.ice else "H" for _ in range(size**2)]
        start, goal = rng.sample(range(size**2), 2)
        marks[start], marks[goal] = "S", "G"
        lake = Lake(["".join(marks[at : at + size]) for at in range(0, size**2, size)])
        return list(lake.rows) if divmod(goal, size) in reachable([lake.start], set(lake.where("FG"))) else None
