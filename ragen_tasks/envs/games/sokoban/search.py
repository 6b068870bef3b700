"""Searching a room's positions, forwards and backwards. A position is two integers, so that this is fast."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from ragen_tasks.envs.games.grids import Cell
from ragen_tasks.envs.games.sokoban.board import MOVES, Board

Position = tuple[int, int]  # the player's bit, and the boxes' bits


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
