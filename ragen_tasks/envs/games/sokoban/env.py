"""Sokoban, with the rules and symbols of the RAGEN benchmark."""

from collections.abc import Mapping
from typing import Any

from pydantic import model_validator

from ragen_tasks.envs.games.grids import with_coordinates
from ragen_tasks.envs.games.sokoban.board import MOVES, XSB, Board
from ragen_tasks.envs.games.sokoban.generator import BoardGenerator
from ragen_tasks.envs.games.words import WordEnv
from ragen_tasks.settings.keys import Settings

_MEANINGS = ("wall", "floor", "target", "box", "box on a target", "you", "you on a target")


class Symbols(Settings):
    """How the model sees each kind of cell, in the order of `XSB`."""

    wall: str = "#"
    floor: str = "_"
    target: str = "O"
    box: str = "X"
    box_on_target: str = "√"
    player: str = "P"
    player_on_target: str = "S"

    @property
    def marks(self) -> list[str]:
        return [mark for _, mark in self]

    @model_validator(mode="after")
    def _be_readable(self) -> "Symbols":
        if any(len(mark) != 1 or not mark.isprintable() or mark in " <[" for mark in self.marks):
            raise ValueError("each symbol must be one visible character other than < and [")
        if len(set(self.marks)) < len(XSB):
            raise ValueError(f"the symbols must all differ, but they are {dict(self)}")
        return self


class SokobanEnv(WordEnv):
    """Push every box onto a target.

    Actions: Up, Down, Left, Right. Walking into a box pushes it if the cell behind it is free.

    Observation: the board in `symbols`, one row a line, and with `coordinates` where things are. `info["legend"]`
    explains the symbols after a reset.

    Rewards: -0.1 an action, blocked ones too; +1 when a box reaches a target and -1 when it leaves one; +10 for
    placing the last box.

    Ending: when all boxes are placed, which sets `info["success"]`. Deadlocks are not detected.

    Reset: `options={"instance": {"board": XSB_ROWS}}` plays that board. Otherwise the seed makes a training board.
    """

    board: Board

    def __init__(
        self, symbols: Mapping[str, str] | None = None, coordinates: bool = False, render_mode: str | None = None
    ) -> None:
        marks = Symbols.parse(symbols or {}, "Sokoban symbols").marks
        super().__init__(MOVES, "".join(marks), render_mode)
        self._coordinates = coordinates
        self._from_xsb = str.maketrans(XSB, "".join(marks))
        self._legend = ", ".join(f"{mark} {meaning}" for mark, meaning in zip(marks, _MEANINGS, strict=True))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        instance = self._instance(options, "board")
        instance = instance or next(BoardGenerator().instances(int(self.np_random.integers(2**53))))
        self.board = Board.from_xsb(instance["board"])
        return self.render(), {"success": False, "legend": self._legend}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        before, after = self.board, self.board.move(self._word(action))
        self.board = after
        reward = after.placed - before.placed + 10 * after.solved - 0.1
        return self.render(), reward, after.solved, False, {"success": after.solved, "effective": after != before}

    def render(self) -> Any:
        board = self.board
        grid = "\n".join(board.to_xsb()).translate(self._from_xsb)
        if not self._coordinates:
            return grid
        return with_coordinates(grid, {"Targets": board.targets, "Boxes": board.boxes, "You": [board.player]})
