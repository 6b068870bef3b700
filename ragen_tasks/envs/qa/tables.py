"""The rows of a Parquet, JSON, JSON Lines or CSV file, told apart by what the file holds."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from ragen_tasks.errors import InputError
from ragen_tasks.utils.files import plain_keys, read_jsonl, read_text, reading

#: Each row, with its place for error messages. Keys are lower-cased and trimmed.
Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_BYTES = 2**31
_HEADER_WITHIN_LINES = 20
_SPACE = re.compile(r"\s*")
_PACKED = {b"\x1f\x8b": "is compressed. Unpack it", b"PK\x03\x04": "is a workbook or zip archive. Save it as CSV UTF-8"}


def read_rows(path: Path, columns: Collection[str]) -> Rows:
    """In a CSV file, the header is the first line that names one of `columns` and something else."""
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for questions. Split it.")
        with path.open("rb") as file:
            head = file.read(4096)
        for magic, problem in _PACKED.items():
            if head.startswith(magic):
                raise InputError(f"{path} {problem}.")
        first = head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
        if head.startswith(b"PAR1"):
            yield from _parquet(path)
        elif first in (b"{", b""):
            yield from read_jsonl(path)
        elif first == b"[":
            yield from _json_array(path, read_text(path))
        else:
            yield from _csv(path, read_text(path), columns)


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                place = f"{path}, row {number}"
                yield place, plain_keys(row, place)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Fetch or write it again.") from None


def _json_array(path: Path, text: str) -> Rows:
    """One item at a time, to know its line. Many such files are one line, so the place has the row's number too."""

    def skip_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    decoder, at = json.JSONDecoder(), skip_space(text.index("[") + 1)
    number, line, counted = 0, 1, 0
    try:
        while not text.startswith("]", at):
            number, line, counted = number + 1, line + text.count("\n", counted, at), at
            row, at = decoder.raw_decode(text, at)
            place = f"{path}, line {line} (row {number})"
            if not isinstance(row, dict):
                raise InputError(f"{place} holds a {type(row).__name__}, not an object with a question and an answer.")
            yield place, plain_keys(row, place)
            at = skip_space(at)
            if text.startswith(",", at):
                at = skip_space(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if (at := skip_space(at + 1)) < len(text):
            raise json.JSONDecodeError("More follows the array", text, at)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        line, reason = getattr(error, "lineno", line), getattr(error, "msg", error)
        raise InputError(f"{path}, line {line} is not valid JSON ({reason}). Mend or fetch the file.") from None


def _csv(path: Path, text: str, columns: Collection[str]) -> Rows:
    file = StringIO(text)
    line, delimiter, header = _header(path, file, columns)
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
    before = line
    try:
        for cells in reader:
            place, line = f"{path}, line {line + 1}", before + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{place} has more cells than the header. Put quotes around text with {delimiter!r}.")
            if (
                any(cell.strip() for cell in cells)
                and [cell.strip().lower() for cell in cells[: len(header)]] != header
            ):
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line + 1} is not valid CSV ({error}). Put quotes around the cell, and double those in it."
        ) from None


def _header(path: Path, file: StringIO, columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names, with `file` left just after it."""
    for line, text in enumerate(islice(file, _HEADER_WITHIN_LINES), start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text[:65_536]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            while names and not names[-1]:
                names.pop()
            if len(names) > 1 and any(name in columns for name in names):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path}, line {line} has two columns named {twice[0]!r}. Rename or remove one.")
                return line, delimiter, names
    file.seek(0)
    raise InputError(
        f"{path} begins with {file.readline(60).strip()!r}, so it is not Parquet, JSON or JSON Lines, nor CSV with a "
        "header such as: question,answer"
    )
