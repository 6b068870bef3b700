"""The rows of a Parquet, JSON Lines, JSON, CSV or TSV file or a workbook, told apart by what the file holds."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from ragen_tasks.data.findings import Findings
from ragen_tasks.data.json_stream import JsonStream
from ragen_tasks.data.text import (
    MAX_LINE_CHARS,
    is_blank,
    lines_of,
    open_bytes,
    open_text,
    parse_line,
    placed_lines,
    plain_keys,
)
from ragen_tasks.errors import InputError

#: Each row, with its place for error messages. Keys are lower-cased and trimmed.
TableRows = Iterator[tuple[str, dict[str, Any]]]

MAX_WORKBOOK_BYTES = 100 * 2**20  # a workbook is unpacked in memory
_HEADER_WITHIN_LINES = 20
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class WorkbookNumber(float):
    """A number that the workbook may show otherwise, as it shows 0.25 as 25%. Its format is not read."""


@dataclass(frozen=True)
class Schema:
    """What a table is expected to hold.

    Args:
        columns: The `column_key`s by which a header, or a list of rows within JSON, is recognised.
        nested: Those of a row's own lists of objects, which are no tables.
        example: A header, for error messages.
        name_cells: The columns of a TSV file that has no header, judging by its first row; or None.
    """

    columns: Collection[str]
    nested: Collection[str]
    example: str
    name_cells: Callable[[Sequence[str]], list[str] | None]

    def known(self, names: Iterable[Any]) -> int:
        """How many of these names are expected."""
        return sum(isinstance(name, str) and len(name) < 200 and column_key(name) in self.columns for name in names)


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name without the differences that do not count.

    >>> column_key("Question text:"), column_key("questionText"), column_key("question_text")
    ('questiontext', 'questiontext', 'questiontext')
    """
    return re.sub(r"[\W_]", "", name.lower()) or name


def read_rows(path: Path, schema: Schema, findings: Findings) -> TableRows:
    """A table's rows, gzipped or not. Blank ones are passed over, and malformed ones go to `findings`."""
    with open_bytes(path) as packed:
        head = packed.read(512)
        packed.seek(0)
        if head.startswith(b"PAR1"):
            yield from _parquet(path, packed)
        elif head.startswith(_WORKBOOKS):
            yield from _workbook(path, packed, schema, findings)
        elif is_tar(head):
            raise InputError(f"{path} is a tar archive. Unpack it, with gzip -d first if it is compressed.")
        else:
            with open_text(path) as file:
                yield from _text(path, file, schema, findings)


def is_tar(head: bytes) -> bool:
    """Whether a file that begins with these bytes is a tar archive."""
    return head[257:262] == b"ustar" and b"\0" in head[:100]


def is_json_lines(file: TextIO) -> bool:
    """Whether the first two lines that are not blank each hold an object."""
    lines = list(islice((line.strip("\ufeff \t\n") for line in lines_of(file) if not is_blank(line)), 2))
    file.seek(0)
    return len(lines) == 2 and lines[0].endswith("}") and all(line.startswith("{") for line in lines)


def json_line(line: str, place: str, findings: Findings) -> list[dict[str, Any]]:
    """The row on a line of JSON Lines, unless the line is blank or malformed."""
    try:
        return [] if is_blank(line) else [parse_line(line, place)]
    except InputError as error:
        findings.refuse(str(error))
        return []


def _text(path: Path, file: TextIO, schema: Schema, findings: Findings) -> TableRows:
    start = file.read(4096)
    file.seek(0)
    if start.lstrip().startswith(("```", "//", "/*")):
        raise InputError(f"{path} begins with a comment or a Markdown code fence. Leave only the table in it.")
    if is_json_lines(file):
        for place, line in placed_lines(path, file):
            yield from ((place, row) for row in json_line(line, place, findings))
    elif re.match(r"\s*(\{|\[\s*[\"\[\]{]|$)", start):
        stream = JsonStream(path, file, MAX_LINE_CHARS)
        while stream.peek():
            for place, row in stream.items() if stream.peek() == "[" else _unwrapped(stream, schema):
                if isinstance(row, dict):
                    yield place, plain_keys(row, place)
                elif isinstance(row, str):  # a table of one column
                    yield place, {"text": row}
                elif row is not None:
                    findings.refuse(f"{place} holds a {type(row).__name__}, not an object with {schema.example}.")
    else:
        yield from _delimited(path, file, schema, findings)


def _parquet(path: Path, packed: BinaryIO) -> TableRows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(packed, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                place = f"{path}, row {number}"
                yield place, plain_keys(row, place)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Fetch or write it again.") from None


def _unwrapped(stream: JsonStream, schema: Schema) -> Iterator[tuple[str, Any]]:
    """The rows of an object: in a list within it, under their ids, by column, or the object itself."""
    place, fields, wrapper = stream.place(), dict[str, Any](), None
    for member_place, key in stream.fields():
        if stream.peek() != "[":
            fields[key] = stream.value()
            continue
        items = stream.items()
        first = list(islice(items, 1))
        is_table = any(isinstance(row, dict) and schema.known(row) for _, row in first)
        if not is_table or column_key(key) in schema.nested or schema.known(fields):
            fields[key] = [value for _, value in chain(first, items)]
        elif wrapper is None:
            wrapper = key
            yield from chain(first, items)
        else:
            raise InputError(f"{member_place}: {wrapper!r} and {key!r} both hold rows. Save each in a file of its own.")
    if wrapper is None:
        yield from _rows_of(place, fields, schema)


def _rows_of(place: str, fields: dict[str, Any], schema: Schema) -> Iterator[tuple[str, Any]]:
    values = list(fields.values())
    columns = [dict(enumerate(value)) if _is_column(value) else value for value in values]
    if not schema.known(fields) and values and all(isinstance(row, dict) and schema.known(row) for row in values):
        yield from ((f"{place}, key {key!r}", {"id": key, **row}) for key, row in fields.items())
    elif values and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        for key in columns[0]:  # as pandas and `datasets` write a table
            yield f"{place}, row {key}", {name: column[key] for name, column in zip(fields, columns, strict=True)}
    else:
        yield place, fields


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(cell, dict) for cell in value)


def _delimited(path: Path, file: TextIO, schema: Schema, findings: Findings) -> TableRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    top = list(islice(lines_of(file), _HEADER_WITHIN_LINES))
    splits = [
        (number, delimiter, cells)
        for number, line in enumerate(top, start=1)
        for delimiter in ",;\t|"
        for cells in csv.reader([line[:65_536]], delimiter=delimiter, skipinitialspace=True)
    ]
    line, delimiter, header = max(splits, key=lambda split: (schema.known(split[2]), len(split[2]) > 1))
    if names := schema.name_cells(top[0].rstrip("\n").split("\t")):
        line, delimiter, header = 0, "\t", names
    elif not schema.known(header):
        raise InputError(
            f"{path} begins with {top[0].strip()[:200]!r}, so it is not Parquet, JSON, JSON Lines or a workbook, nor "
            f"CSV with a header such as {schema.example}."
        )
    records = _records(path, chain(top[line:], lines_of(file)), line, delimiter)
    yield from _under(f"{path}, line {line}", header, records, findings)


def _records(path: Path, lines: Iterable[str], before: int, delimiter: str) -> Iterator[tuple[str, Sequence[Any]]]:
    """Each record's place and cells. Many TSV files quote nothing, so that a quotation mark in them is text."""
    pending: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            pending.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        try:
            records = [next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t":
                fix = "Put quotes around the cell, and double those in it."
                raise InputError(f"{path}, line {before + 1} is not valid CSV ({error}). {fix}") from None
            records = [line.rstrip("\n").split("\t") for line in pending]
        yield from ((f"{path}, line {number}", cells) for number, cells in enumerate(records, start=before + 1))
        before += len(pending)
        pending.clear()


def _workbook(path: Path, packed: BinaryIO, schema: Schema, findings: Findings) -> TableRows:
    """The visible sheet whose header has most of the expected columns."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise InputError(f"{path} has over {MAX_WORKBOOK_BYTES >> 20} MiB, the limit for a workbook. Save it as CSV.")
    headers = {}
    try:
        book = CalamineWorkbook.from_filelike(packed)
        for name in (sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
            top = islice(book.get_sheet_by_name(name).iter_rows(), _HEADER_WITHIN_LINES)
            known = [schema.known(cells) for cells in top]
            if any(known[:-1]):  # with a row under it
                headers[name] = max(known), known.index(max(known))
    except CalamineError as error:
        raise InputError(f"{path} is no workbook that can be read ({error}). Unzip it, or save it as CSV.") from None
    if not headers:
        raise InputError(f"{path} has no sheet with a header such as {schema.example}.")
    name = max(headers, key=lambda name: headers[name][0])
    if others := [other for other in headers if other != name and headers[other][0] == headers[name][0]]:
        raise InputError(
            f"{path}: the sheets {[name, *others]} all hold rows. Join them, or hide or remove all but one."
        )
    records = (
        (f"{path}, sheet {name!r}, row {number}", [_value(cell) for cell in cells])
        for number, cells in enumerate(book.get_sheet_by_name(name).iter_rows(), start=1)
    )
    place, header = next(islice(records, headers[name][1], None))
    yield from _under(place, [cell or f"unnamed {at + 1}" for at, cell in enumerate(header)], records, findings)


def _value(cell: Any) -> Any:
    """A workbook stores every number as a float."""
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() else WorkbookNumber(cell)


def _under(
    place: str, header: Sequence[Any], records: Iterable[tuple[str, Sequence[Any]]], findings: Findings
) -> TableRows:
    """Records as rows. A repeated header, as where files were joined, is passed over."""

    def as_names(cells: Sequence[Any]) -> list[str]:
        return [str(cell).strip("\ufeff").strip().lower() for cell in cells]

    names = as_names(header)
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{place} has two columns named {twice[0]!r}. Rename or remove one.")
    for place, cells in records:
        plain = as_names(cells)
        if any(plain[len(names) :]):
            findings.refuse(f"{place} has more cells than the header. Name each column, and quote text with a comma.")
        elif any(plain) and plain[: len(names)] != names:
            yield place, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
