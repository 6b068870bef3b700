"""Reading files of levels in XSB notation, as people save them."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ragen_tasks.envs.games.grids import reachable
from ragen_tasks.envs.games.instances import Rows
from ragen_tasks.envs.sokoban.board import MAX_SIDE, Board
from ragen_tasks.errors import InputError
from ragen_tasks.utils.files import reading

MAX_FILE_BYTES = 20_000_000

_SPELLINGS = str.maketrans("-_\N{NO-BREAK SPACE}pPbB", "   @+$*")  # the letters are those of .sok files
_NOT_A_CELL = re.compile(r"[^# .$*@+]")
_RUN_LENGTH = re.compile(r"[\d|()# .$*@+]+")
_COMMENT_BLOCK = re.compile(r"(?ims)^comment: *$(?:(?!^comment:).)*?^comment[-_]end:")


def read_levels(path: Path) -> list[Rows]:
    """Every level of a file, as a rectangle in which all that lies outside the walls is wall.

    Whatever is not a row of a level, such as a title, a comment or a blank line, separates levels.
    """
    levels = []
    for is_row, lines in itertools.groupby(_lines(path), key=lambda line: line[1] is not None):
        numbers, rows = zip(*lines, strict=True)
        if is_row and any(row.strip().strip("#") for row in rows):  # solid lines alone are an ornament
            try:
                levels.append(_level(list(rows)))
            except InputError as error:
                raise InputError(f"{path}, level at lines {numbers[0]} to {numbers[-1]}: {error}") from None
    if not levels:
        raise InputError(f"{path} holds no level. Save it as UTF-8 text, with rows in XSB notation such as #@$.#")
    return levels


def _lines(path: Path) -> Iterator[tuple[int, str | None]]:
    """Each line's number, and its cells if it is a row of a level."""
    with reading(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} has over {MAX_FILE_BYTES:,} bytes. Split it.")
        text = path.read_text(encoding="utf-8-sig", errors="replace")  # only titles and comments go beyond ASCII
    lines = _COMMENT_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text).split("\n")
    cells = [line.lstrip("\ufeff").partition(";")[0].translate(_SPELLINGS).rstrip() for line in lines]
    is_row = ["#" in row and not _NOT_A_CELL.search(row) for row in cells]
    for index, row in enumerate(cells):
        within_rows = 0 < index < len(cells) - 1 and is_row[index - 1] and is_row[index + 1]
        if not is_row[index] and (fault := _spoilt_row(row, within_rows)):
            raise InputError(f"{path}, line {index + 1}: {fault}")
        yield index + 1, row if is_row[index] else None


def _spoilt_row(row: str, within_rows: bool) -> str | None:
    """What is wrong with a line that is no row, if it looks meant as one and not as a title or a comment."""
    strays = list(_NOT_A_CELL.finditer(row))
    if _RUN_LENGTH.fullmatch(row) and re.search(r"\d#|#\|", row):
        return "this level is run-length encoded. Save it with every cell written out."
    between_walls = row.lstrip().startswith("#") and row.endswith("#")
    if between_walls and within_rows and not re.search("[a-z]{2}", row):
        return f"{strays[0][0]!r} in column {strays[0].start() + 1} is not one of XSB's '# .$*@+', '-' and '_'."
    return None


def _level(rows: Rows) -> Rows:
    height, width = len(rows), max(map(len, rows))
    if max(height, width) > MAX_SIDE:
        raise InputError(f"it is {width} x {height} cells, and the limit is {MAX_SIDE} a side.")
    rows = [row.ljust(width) for row in rows]
    walls = {(r, c) for r, row in enumerate(rows) for c, mark in enumerate(row) if mark == "#"}
    around = set(itertools.product(range(-1, height + 1), range(-1, width + 1)))
    outside = reachable([(-1, -1)], around - walls)
    # A box on a target outside the walls is an ornament too.
    pieces = {(r, c) for r, row in enumerate(rows) for c, mark in enumerate(row) if mark in ".$@+"}
    if not pieces or pieces & outside:
        raise InputError(
            "walls do not enclose it. Look for a gap in them, or for a blank line or a stray character within it."
        )
    rows = ["".join("#" if (r, c) in outside else mark for c, mark in enumerate(row)) for r, row in enumerate(rows)]
    return Board.from_xsb(rows).to_xsb()
