"""A Sokoban position and its moves, and a fast form of both for searching forwards and backwards."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from ragen_tasks.envs.games.grids import MAX_SIDE, Cell
from ragen_tasks.errors import InputError

MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
Position = tuple[int, int]  # the player's bit, and the boxes' bits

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


class Room:
    """The floor and targets of a board, with one bit for each floor cell."""

    def __init__(self, floor: Iterable[Cell], targets: Iterable[Cell]) -> None:
        self._bits = bits = {cell: 1 << index for index, cell in enumerate(sorted(floor))}
        self.targets = self._mask(targets)

        def line(cell: Cell, step: Cell) -> tuple[int, ...]:
            return tuple(bits.get((cell[0] + n * step[0], cell[1] + n * step[1]), 0) for n in (-1, 1, 2))

        # For each cell and move: the cell behind, the one ahead and the one beyond that. A wall is 0.
        self._lines = {bit: [line(cell, step) for step in MOVES.values()] for cell, bit in bits.items()}

    def _mask(self, cells: Iterable[Cell]) -> int:
        return sum(self._bits[cell] for cell in cells)

    def position(self, board: Board) -> Position:
        return self._bits[board.player], self._mask(board.boxes)

    def cells(self, mask: int) -> frozenset[Cell]:
        return frozenset(cell for cell, bit in self._bits.items() if bit & mask)

    @cached_property
    def dead(self) -> int:
        """The cells from which no box can ever reach a target."""
        live = [bit for bit in self._lines if bit & self.targets]
        for bit in live:
            live += [ahead for _, ahead, beyond in self._lines[bit] if ahead and beyond and ahead not in live]
        return ~sum(live)

    def moves(self, position: Position) -> list[Position]:
        """Where each of `MOVES` leads."""
        player, boxes = position
        after = []
        for _, ahead, beyond in self._lines[player]:
            if ahead & ~boxes:
                after.append((ahead, boxes))
            elif ahead and beyond & ~boxes:
                after.append((ahead, boxes ^ ahead ^ beyond))
            else:
                after.append(position)
        return after

    def layers(self) -> Iterator[list[Position]]:
        """The positions whose shortest solution has 1 move, then 2, and so on, found by pulling boxes backwards."""
        layer = [(bit, self.targets) for bit in self._lines if not bit & self.targets]
        seen = set(layer)
        while True:
            earlier = []
            for player, boxes in layer:
                for behind, ahead, _ in self._lines[player]:
                    if behind & ~boxes:
                        earlier.append((behind, boxes))
                        if ahead & boxes:
                            earlier.append((behind, boxes ^ ahead ^ player))
            layer = [position for position in dict.fromkeys(earlier) if position not in seen]
            if not layer:
                return
            seen.update(layer)
            yield layer
