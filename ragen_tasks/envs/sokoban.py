"""Sokoban, with the rules and symbols of the RAGEN benchmark."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.spaces import Text

from ragen_tasks.envs.instances import shipped_instances
from ragen_tasks.envs.spaces import Words
from ragen_tasks.errors import InputError

Cell = tuple[int, int]

MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
MAX_SIDE = 100

# A cell in XSB, the usual notation for levels; how the model sees it; and what it is.
_CELLS = (
    ("#", "#", "wall"),
    (" ", "_", "floor"),
    (".", "O", "target"),
    ("$", "X", "box"),
    ("*", "√", "box on a target"),
    ("@", "P", "you"),
    ("+", "S", "you on a target"),
)
_SYMBOLS = str.maketrans({xsb: symbol for xsb, symbol, _ in _CELLS})
_LEGEND = ", ".join(f"{symbol} {meaning}" for _, symbol, meaning in _CELLS)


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
            if ord(mark) not in _SYMBOLS:
                raise InputError(f"Sokoban board, row {r + 1}, column {c + 1}: {mark!r} is not one of XSB's '# .$*@+'.")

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
        return ["".join(self._mark((r, c)) for c in range(self.width)) for r in range(self.height)]

    def _mark(self, cell: Cell) -> str:
        if cell not in self.floor:
            return "#"
        off_and_on_target = "@+" if cell == self.player else "$*" if cell in self.boxes else " ."
        return off_and_on_target[cell in self.targets]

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


class SokobanEnv(gymnasium.Env[str, str]):
    """Push every box onto a target.

    Actions: Up, Down, Left, Right, in any letter case. Walking into a box pushes it if the cell behind it is free.

    Observation: the board, one row a line. `info["legend"]` explains the symbols after a reset.

    Rewards: -0.1 an action, blocked ones too; +1 when a box reaches a target and -1 when it leaves one; +10 for
    placing the last box.

    Ending: when all boxes are placed, which sets `info["success"]`. Deadlocks are not detected.

    Reset: `options={"instance": {"board": XSB_ROWS}}` plays that board. Otherwise the seed picks a validation board.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012 (Gymnasium declares it so)
    action_space: Words
    board: Board

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = Words(MOVES)
        self.observation_space = Text(MAX_SIDE * (MAX_SIDE + 1), charset="".join(_SYMBOLS.values()) + "\n")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        instance = (options or {}).get("instance")
        if instance is None:
            boards = shipped_instances("sokoban_val")
            instance = boards[self.np_random.integers(len(boards))]
        if "board" not in instance:
            raise InputError(f"A Sokoban instance needs `board`, a list of XSB rows. This has {list(instance)}.")
        self.board = Board.from_xsb(instance["board"])
        return self.render(), {"success": False, "legend": _LEGEND}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        direction = self.action_space.match(str(action))
        if direction is None:
            raise InputError(f"{action!r} is not a Sokoban action. Use one of {', '.join(MOVES)}.")
        before, after = self.board, self.board.move(direction)
        self.board = after
        reward = after.placed - before.placed + 10 * after.solved - 0.1
        return self.render(), reward, after.solved, False, {"success": after.solved, "effective": after != before}

    def render(self) -> Any:
        return "\n".join(self.board.to_xsb()).translate(_SYMBOLS)
