"""Reading files of levels in XSB notation or as .slc collections, as people save them."""

import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from ragen_tasks.data.findings import Findings
from ragen_tasks.data.text import open_text
from ragen_tasks.envs.games.grids import MAX_SIDE, Grid, reachable
from ragen_tasks.envs.games.sokoban.board import Board
from ragen_tasks.errors import InputError

MAX_FILE_BYTES = 20_000_000

_SPELLINGS = str.maketrans("-_\N{NO-BREAK SPACE}pPbB", "   @+$*")  # the letters are those of .sok files
_NOT_A_CELL = re.compile(r"[^# .$*@+]")
_RUN_LENGTH = re.compile(r"[\d|()# .$*@+]+")
#: The player between walls: somewhere in a line, or in all of one whose walls are another character.
_PLAYER_ROW = re.compile(r"#[ .$*]*[@+][ .$*]*#|^ *([^ .$*@+])(?:\1|[ .$*])*@(?:\1|[ .$*])*\1$")
_COMMENT_BLOCK = re.compile(r"(?ims)^comment: *$(?:(?!^comment:).)*?^comment[-_]end:")


def read_levels(path: Path) -> list[Grid]:
    """Every level of a file, as a rectangle in which all that lies outside the walls is wall.

    In XSB, whatever is not a row of a level, such as a title, a comment or a blank line, separates levels.
    """
    with open_text(path, only_ascii=True) as file:  # only titles and comments go beyond ASCII
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path} has over {MAX_FILE_BYTES:,} bytes. Split it.")
    levels, findings = [], Findings()
    is_collection = text.lstrip().startswith("<") and re.search(r"<(\?xml|SokobanLevels)", text)
    for place, rows in _collection(path, text) if is_collection else _blocks(path, text, findings):
        try:
            levels.append(_level(rows))
        except InputError as error:
            findings.refuse(f"{path}, {place}: {error}")
    findings.check(str(path), len(levels), max_share=0)
    if not levels:
        raise InputError(f"{path} holds no level. Save it as UTF-8 text, with rows in XSB notation such as #@$.#")
    return levels


def _collection(path: Path, text: str) -> Iterator[tuple[str, Grid]]:
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not a valid .slc collection ({error}). Mend it, or get it again.") from None
    for number, level in enumerate(root.iterfind(".//{*}Level"), start=1):
        rows = ["".join(row.itertext()).translate(_SPELLINGS).rstrip() for row in level.iterfind("{*}L")]
        yield f"level {number} (Id {level.get('Id')!r})", rows


def _blocks(path: Path, text: str, findings: Findings) -> Iterator[tuple[str, Grid]]:
    lines = _COMMENT_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text).split("\n")
    spelt = [line.lstrip("\ufeff").partition(";")[0].translate(_SPELLINGS).rstrip() for line in lines]
    cells = [re.sub(r"^[ \t]+", lambda indent: indent[0].expandtabs(), row) for row in spelt]
    is_row = ["#" in row and not _NOT_A_CELL.search(row) for row in cells]
    spoilt = {}
    for index, row in enumerate(cells):
        neighbours = sum(is_row[max(index - 1, 0) : index + 2])
        if not is_row[index] and (fault := _spoilt_row(row, neighbours)):
            spoilt[index] = fault
    for in_level, group in itertools.groupby(range(len(cells)), key=lambda index: is_row[index] or index in spoilt):
        block = list(group)
        rows = [cells[index] for index in block]
        if faulty := [index for index in block if index in spoilt]:
            findings.refuse(f"{path}, line {faulty[0] + 1}: {spoilt[faulty[0]]}")
        elif in_level and any(row.strip().strip("#") for row in rows):  # solid lines alone are an ornament
            if any("\t" in spelt[index] for index in block):
                rows = textwrap.dedent("\n".join(rows)).split("\n")
            yield f"level at lines {block[0] + 1} to {block[-1] + 1}", rows


def _spoilt_row(row: str, neighbours: int) -> str | None:
    """What is wrong with a line that is no row, if it looks meant as one and not as a title or a comment.

    `neighbours` is how many of the two lines beside it are rows.
    """
    if _RUN_LENGTH.fullmatch(row) and re.search(r"\d#|#\|", row):
        return "this level is run-length encoded. Save it with every cell written out."
    between_walls = row.lstrip().startswith("#") and row.endswith("#") and not re.search("[a-z]{2}", row)
    in_level = neighbours == 2 or (neighbours == 1 and re.search("[@+$]", row))
    return _stray(row) if (between_walls and in_level) or _PLAYER_ROW.search(row[: 3 * MAX_SIDE]) else None


def _stray(row: str) -> str | None:
    stray = _NOT_A_CELL.search(row)
    return stray and f"{stray[0]!r} in column {stray.start() + 1} is not one of XSB's '# .$*@+', '-' and '_'."


def _level(rows: Grid) -> Grid:
    if stray := next(filter(None, map(_stray, rows)), None):
        raise InputError(stray)
    height, width = len(rows), max(map(len, rows), default=0)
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
