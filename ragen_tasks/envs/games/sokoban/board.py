"""A Sokoban position and its moves."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ragen_tasks.envs.games.grids import Cell
from ragen_tasks.errors import InputError

MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
MAX_SIDE = 100

#: The usual notation for levels: wall, floor, target, box, box on a target, player, player on a target.
XSB = "# .$*@+"


class Board(NamedTuple):
    """One position. Cells are (row, column), and whatever is not floor is wall."""

    height: int
    width: int
    floor: frozenset[Cell]
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @classmethod
    def from_xsb(cls, rows: Sequence[str]) -> "Board":
        if isinstance(rows, str) or not rows or max(len(rows), *map(len, rows)) > MAX_SIDE:
            raise InputError(f"A Sokoban board is a list of 1 to {MAX_SIDE} rows of up to {MAX_SIDE} cells.")
        cells = {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
        for (r, c), mark in cells.items():
            if mark not in XSB:
                raise InputError(f"Sokoban board, row {r + 1}, column {c + 1}: {mark!r} is not one of XSB's {XSB!r}.")

        def where(marks: str) -> frozenset[Cell]:
            return frozenset(cell for cell, mark in cells.items() if mark in marks)

        players, boxes, targets = where("@+"), where("$*"), where(".*+")
        if len(players) != 1 or len(boxes) != len(targets) or boxes == targets:
            raise InputError(
                "A Sokoban board needs one player, as many boxes as targets, and a box that is not yet on one. "
                f"This has {len(players)} players, {len(boxes)} boxes and {len(targets)} targets."
            )
        return cls(len(rows), max(map(len, rows)), where(" .$*@+"), targets, boxes, *players)

    def to_xsb(self) -> list[str]:
        rows = list(_empty_room(self.height, self.width, self.floor, self.targets))
        for (r, c), off_and_on_target in [(self.player, "@+"), *((box, "$*") for box in self.boxes)]:
            rows[r] = rows[r][:c] + off_and_on_target[(r, c) in self.targets] + rows[r][c + 1 :]
        return rows

    def move(self, direction: str) -> "Board":
        """The position after a move; this one if the move is blocked."""
        down, right = MOVES[direction]
        ahead = (self.player[0] + down, self.player[1] + right)
        if ahead not in self.floor:
            return self
        if ahead not in self.boxes:
            return self._replace(player=ahead)
        beyond = (ahead[0] + down, ahead[1] + right)
        if beyond not in self.floor or beyond in self.boxes:
            return self
        return self._replace(player=ahead, boxes=self.boxes - {ahead} | {beyond})

    @property
    def placed(self) -> int:
        return len(self.boxes & self.targets)

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets


@lru_cache(maxsize=1024)
def _empty_room(height: int, width: int, floor: frozenset[Cell], targets: frozenset[Cell]) -> tuple[str, ...]:
    marks = dict.fromkeys(floor, " ") | dict.fromkeys(targets, ".")
    return tuple("".join(marks.get((r, c), "#") for c in range(width)) for r in range(height))
