"""Seeded Sokoban boards whose shortest solution has a known length."""

import itertools
import random
from collections.abc import Hashable

from pydantic import PositiveInt, model_validator

from ragen_tasks.envs.games.grids import Cell, Grid, GridGenerator
from ragen_tasks.envs.games.sokoban.board import MOVES, Board, Room
from ragen_tasks.settings.keys import key

_MAX_POSITIONS = 200_000  # a room's search ends here, with the lengths that it has reached
# The floor that one step of the walk clears, around its cell.
_BRUSHES = (
    ((0, -1), (0, 0), (0, 1)),
    ((-1, 0), (0, 0), (1, 0)),
    ((0, -1), (0, 0), (1, 0)),
    ((0, 0), (0, 1), (1, 0)),
    ((0, -1), (0, 0), (1, -1), (1, 0)),
)


class BoardGenerator(GridGenerator):
    """A random walk carves a room. The boxes are pulled off random targets to a random one of the lengths allowed."""

    game, grid_key = "sokoban", "board"

    size: int = key("Cells on each side, with the outer wall: 5 to 12", default=6, ge=5, le=12)
    boxes: int = key("How many there are: 1 to 4", default=1, ge=1, le=4)
    min_moves: PositiveInt = key("The least length of the shortest solution", default=1)
    max_moves: PositiveInt = key("Its greatest length", default=10)

    @model_validator(mode="after")
    def _have_a_range(self) -> "BoardGenerator":
        if self.min_moves > self.max_moves:
            raise ValueError(f"min_moves ({self.min_moves}) is above max_moves ({self.max_moves})")
        return self

    def generate(self, seed: int) -> Grid | None:
        """The seed's board, unless its room has none. No box starts on a target."""
        rng = random.Random(seed)
        floor = self._carve(rng)
        if len(floor) <= 2 * self.boxes:
            return None
        targets = rng.sample(sorted(floor), self.boxes)
        room, choices, searched = Room(floor, targets), [], 0
        for moves, layer in enumerate(itertools.islice(room.layers(), self.max_moves), start=1):
            if moves >= self.min_moves and (starts := [p for p in layer if not p[1] & room.targets]):
                choices.append(starts)
            if (searched := searched + len(layer)) > _MAX_POSITIONS:
                break
        if not choices:
            return None
        player, boxes = rng.choice(rng.choice(choices))
        return Board(self.size, self.size, floor, frozenset(targets), room.cells(boxes), *room.cells(player)).to_xsb()

    def _carve(self, rng: random.Random) -> frozenset[Cell]:
        inside, steps = range(1, self.size - 1), list(MOVES.values())
        r, c, step = rng.choice(inside), rng.choice(inside), rng.choice(steps)
        floor: set[Cell] = set()
        for _ in range(int(3.4 * self.size)):
            if rng.random() < 0.35:
                step = rng.choice(steps)
            if r + step[0] in inside and c + step[1] in inside:
                r, c = r + step[0], c + step[1]
            floor.update((r + down, c + right) for down, right in rng.choice(_BRUSHES))
        return frozenset(cell for cell in floor if cell[0] in inside and cell[1] in inside)

    @staticmethod
    def form(rows: Grid) -> Hashable:
        """What stays of a board when it is turned, mirrored or shifted within its walls."""
        width = max(map(len, rows))
        for _ in range(4):  # turn it, and peel the solid wall off each side
            rows = list(itertools.dropwhile(lambda row: not row.strip("#"), (row.ljust(width, "#") for row in rows)))
            rows, width = ["".join(column) for column in zip(*reversed(rows), strict=True)], len(rows)
        return GridGenerator.form(rows)
