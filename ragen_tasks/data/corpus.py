"""Corpus files, read from disk by offset."""

import hashlib
import json
import mmap
import os
import tarfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ragen_tasks.data.cache import file_stamp
from ragen_tasks.data.findings import Findings
from ragen_tasks.data.passages import SCHEMA, EmptyPassageError, passage_of, unread_texts
from ragen_tasks.data.tables import is_json_lines, is_tar, json_line, read_rows
from ragen_tasks.data.text import GZIP, MAX_LINE_CHARS, open_text, parse_line, reading
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Passage, RetrieverError
from ragen_tasks.retrieval.cache import cached_reading

#: Of a file's rows, or of a folder's documents.
MAX_SKIPPED_SHARE = 0.5

_FIX = "A corpus is a table with the columns title and text, a document, or a folder of documents."
_COPY = "corpus.jsonl"

#: Each row with its offset in the file that is searched, and its place for error messages.
_Located = Iterator[tuple[int, str, dict[str, Any]]]


class Corpus(Sequence[Passage]):
    """The passages of a table. Only their offsets are held, and processes share those.

    JSON Lines in UTF-8 is searched where it lies, and any other table in a cached copy. The first opening checks every
    row. `digest` covers the titles and texts in order, and not how they were saved.

    Args:
        path: The table.
        name: Where the passages came from, if `path` was made of something else.
        pooled: Whether that was a question file.
    """

    #: The size that its passages were cut to, if they were cut from documents by the present rules.
    passage_chars: int | None = None

    def __init__(self, path: Path, name: str | None = None, pooled: bool = False) -> None:
        self.name, self.pooled = name or str(path), pooled
        stamp = file_stamp(path)
        if not path.is_file():
            raise InputError(f"{path} is not a file. {_FIX}")
        table, findings = cached_reading("tables", stamp, lambda folder, findings: _scan(path, folder, findings))
        findings.log(self.name)
        self.skipped = findings.skipped
        self.path = table / _COPY if (table / _COPY).exists() else path
        self.digest = (table / "digest").read_text()
        self._offsets = np.load(table / "offsets.npy", mmap_mode="r")
        self._file = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._bytes = mmap.mmap(self._file, 0, access=mmap.ACCESS_READ)
        self._opened_as = self._state()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Passage:  # type: ignore[override]
        return passage_of(self._row(row), self.name)

    def document(self, row: int) -> dict[str, Any]:
        """The row as the file has it, with the `id` and `contents` that Search-R1's clients expect."""
        fields = self._row(row)
        passage = passage_of(fields, self.name)
        # Its clients take the first line for the title, whatever it holds.
        titled = passage.title and not fields.get("title") and isinstance(fields.get("contents"), str)
        contents = fields["contents"] if titled else f'"{passage.title}"\n{passage.text}'
        return {"id": str(row), **fields, "contents": contents}

    def describe(self) -> dict[str, Any]:
        """Plain JSON for results."""
        described = {"name": self.name, "pooled": self.pooled, "passages": len(self), "digest": self.digest}
        optional = {"skipped": self.skipped, "passage_chars": self.passage_chars}
        return described | {key: value for key, value in optional.items() if value}

    def _row(self, row: int) -> dict[str, Any]:
        row = range(len(self))[row]
        start, end = self._offsets[row : row + 2].tolist()
        if self._state() != self._opened_as:
            raise RetrieverError(f"{self.path} changed while it was being searched. Start again.")
        return parse_line(self._bytes[start:end].splitlines()[0].decode(), self.name)  # skipped lines may follow it

    def _state(self) -> tuple[int, int]:
        stat = os.fstat(self._file)
        return stat.st_size, stat.st_mtime_ns


def _scan(path: Path, folder: Path, findings: Findings) -> None:
    """Write where each row starts, then where the last one ends."""
    offsets, digest, unread = array("q"), hashlib.sha256(), Counter[str]()
    bare_titles = 0
    with reading(path):
        span = _span(path)
    for offset, place, row in _in_place(path, *span, findings) if span else _copied(path, folder / _COPY, findings):
        try:
            passage = passage_of(row, place)
        except EmptyPassageError as error:
            findings.skip(str(error))
        except InputError as error:
            findings.refuse(str(error))
        else:
            digest.update(f"{len(passage.title)} {len(passage.text)} {passage.title}{passage.text}".encode())
            offsets.append(offset)
            unread.update(unread_texts(row, passage))
            bare_titles += passage.text == passage.title
    findings.check(str(path), len(offsets), MAX_SKIPPED_SHARE)
    if not offsets:
        raise InputError(f"{path} holds no passages. {_FIX}")
    if bare_titles > len(offsets) / 10:
        findings.warn(f"{path}: {bare_titles:,} of {len(offsets):,} passages have nothing but their title.")
    if columns := sorted(name for name, rows in unread.items() if rows > len(offsets) / 10):
        raise InputError(
            f"{path}: {columns} has more text than the column that would be searched. Name the column to search "
            '"text", and remove or rename the other.'
        )
    offsets.append(span[1] if span else (folder / _COPY).stat().st_size)
    np.save(folder / "offsets.npy", np.frombuffer(offsets, dtype=np.int64))
    (folder / "digest").write_text(digest.hexdigest()[:16])


def _span(path: Path) -> tuple[int, int] | None:
    """The bytes that hold the rows as JSON Lines in UTF-8, if any do.

    Search-R1's wiki-18.jsonl is, despite its name, a tar archive of one file.
    """
    with path.open("rb") as file:
        head = file.read(512)
    if not is_tar(head):
        if head.startswith(GZIP) or not head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            return None
        with open_text(path) as text:
            return (0, path.stat().st_size) if text.encoding.startswith("utf-8") and is_json_lines(text) else None
    try:
        with tarfile.open(path, "r:") as archive:
            [member] = (member for member in archive if member.isfile())
    except (tarfile.TarError, ValueError):
        raise InputError(f"{path} is a tar archive, but not a whole one of one file. Fetch or unpack it.") from None
    return member.offset_data, member.offset_data + member.size


def _in_place(path: Path, start: int, end: int, findings: Findings) -> _Located:
    progress = tqdm(desc=f"Reading {path.name}", total=end - start, unit="B", unit_scale=True, delay=5)
    with reading(path), path.open("rb") as raw, progress:
        raw.seek(start)
        file = TextIOWrapper(raw, encoding="latin-1", newline="")  # one character a byte, and any line ending
        lines = iter(lambda: file.readline(min(MAX_LINE_CHARS + 1, end - start)), "")
        for number, spelt in enumerate(lines, start=1):
            place, line = f"{path}, line {number}", spelt.encode("latin-1").decode(errors="surrogateescape")
            for row in json_line(line, place, findings):
                yield start, place, row
            start += len(spelt)
            progress.update(len(spelt))


def _copied(path: Path, copy: Path, findings: Findings) -> _Located:
    with copy.open("wb") as file:
        for place, row in tqdm(read_rows(path, SCHEMA, findings), f"Reading {path.name}", unit=" rows", delay=5):
            offset, line = file.tell(), json.dumps(row, default=str, ensure_ascii=False)
            file.write(line.encode(errors="backslashreplace") + b"\n")  # which spells a lone surrogate as JSON does
            yield offset, place, json.loads(line)
