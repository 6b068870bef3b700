"""The passages that are searched, read from disk by offset."""

import hashlib
import json
import mmap
import os
import tarfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ragen_tasks.data.cache import cached_folder, file_stamp
from ragen_tasks.data.cutting import TEXT_CHARS
from ragen_tasks.data.documents import Cutting, document_rows, is_documents, list_documents
from ragen_tasks.data.findings import EmptyRowError, Findings
from ragen_tasks.data.passages import MAX_SKIPPED_SHARE, SCHEMA, Passage, passage_of, unread_texts
from ragen_tasks.data.questions.columns import USUAL_COLUMNS, ColumnSettings
from ragen_tasks.data.questions.reading import pooled_rows
from ragen_tasks.data.tables import TableRows, is_json_lines, is_tar, json_line, read_rows
from ragen_tasks.data.text import GZIP, current_encoding, open_text, parse_line, placed_lines, reading
from ragen_tasks.errors import InputError
from ragen_tasks.migrations.indexes import recorded_cutting
from ragen_tasks.retrieval.base import RetrieverError
from ragen_tasks.retrieval.store import MANIFEST, Manifest

_FIX = "A corpus is a table with the columns title and text, a document, or a folder of documents."
_COPY = "corpus.jsonl"

#: Each row with its offset in the file that is searched, and its place for error messages.
_Located = Iterator[tuple[int, str, dict[str, Any]]]


class Extraction(NamedTuple):
    """How passages are taken from something that is no table of them."""

    rows: Callable[[Findings], TableRows]
    stamp: str  # changes whenever those would
    is_pool: bool = False  # they come with a file's questions
    passage_chars: int | None = None  # they are cut from documents


class Corpus(Sequence[Passage]):
    """The passages of a table, or of an `extraction`. Only their offsets are held, and processes share those.

    JSON Lines in UTF-8 is searched where it lies, and all else in a cached copy. The first opening checks every row.
    `digest` covers the titles and texts in order, and not how they were saved.
    """

    def __init__(self, path: Path, extraction: Extraction | None = None) -> None:
        self.name = str(path)
        self.pooled = bool(extraction and extraction.is_pool)
        self.passage_chars = extraction and extraction.passage_chars
        stamp = extraction.stamp if extraction else file_stamp(path)
        table = cached_folder("tables", f"{current_encoding.get()} {stamp}", partial(_scan, path, extraction))
        findings = Findings(**json.loads((table / "findings.json").read_text()))  # so that every run is told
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


def open_corpus(path: Path, passage_chars: int | None = None, index: Path | None = None) -> Corpus:
    """A folder of documents, one document, a table of passages, or a question file that carries its own.

    Args:
        path: Any of these.
        passage_chars: The size to cut documents to.
        index: Its index, if it has one, so that documents are cut as they were for that.
    """
    if is_documents(path):
        return document_corpus(path, _cutting(passage_chars, index))
    if passage_chars:
        raise InputError(f"`passage_chars` cuts documents, and each row of {path} is one passage. Remove it.")
    try:
        return Corpus(path)
    except InputError as error:
        try:
            return pooled_corpus(path)
        except InputError:
            raise error from None


def document_corpus(source: Path, cutting: Cutting) -> Corpus:
    """The passages of a folder's documents, or of one document."""
    documents = list_documents(source, cutting)
    stamp = "\n".join([f"{source} {cutting.passage_chars}", *(f"{path} {file_stamp(path)}" for path in documents)])
    rows = partial(document_rows, source, documents, cutting)
    return Corpus(source, Extraction(rows, stamp, passage_chars=cutting.passage_chars))


def pooled_corpus(path: Path, columns: ColumnSettings = USUAL_COLUMNS) -> Corpus:
    """The passages that come with a file's questions."""
    return Corpus(path, Extraction(partial(pooled_rows, path, columns), f"pool {file_stamp(path)}", is_pool=True))


def _cutting(asked: int | None, index: Path | None) -> Cutting:
    if index is None or not (index / MANIFEST).is_file():
        return Cutting.at(asked or TEXT_CHARS)
    recorded = Manifest.read(index).passage_chars
    if asked not in (None, recorded or TEXT_CHARS):
        raise InputError(f"The index {index} was not built with `passage_chars` {asked}. Remove that, or index anew.")
    return recorded_cutting(recorded)


def _scan(path: Path, extraction: Extraction | None, folder: Path) -> None:
    """Write where each row starts, then where the last one ends."""
    findings, span = Findings(), None if extraction else _span(path)
    if span:
        located = _in_place(path, *span, findings)
    else:
        rows = extraction.rows(findings) if extraction else read_rows(path, SCHEMA, findings)
        located = _copied(tqdm(rows, f"Reading {path.name}", unit=" passages", delay=5), folder / _COPY)
    offsets, digest, unread = array("q"), hashlib.sha256(), Counter[str]()
    bare_titles = 0
    for offset, place, row in located:
        try:
            passage = passage_of(row, place)
        except EmptyRowError as error:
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
    (folder / "findings.json").write_text(json.dumps(asdict(findings)))


def _span(path: Path) -> tuple[int, int] | None:
    """The bytes that hold the rows as JSON Lines in UTF-8, if any do.

    Search-R1's wiki-18.jsonl is, despite its name, a tar archive of one file.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. {_FIX}")
    with reading(path), path.open("rb") as file:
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
        for place, padded in placed_lines(path, file):
            if not (spelt := padded[: end - start]):  # an archive goes on after its file
                break
            line = spelt.encode("latin-1").decode(errors="surrogateescape")
            for row in json_line(line, place, findings):
                yield start, place, row
            start += len(spelt)
            progress.update(len(spelt))


def _copied(rows: Iterable[tuple[str, dict[str, Any]]], copy: Path) -> _Located:
    with copy.open("wb") as file:
        for place, row in rows:
            offset, line = file.tell(), json.dumps(row, default=str, ensure_ascii=False)
            file.write(line.encode(errors="backslashreplace") + b"\n")  # which spells a lone surrogate as JSON does
            yield offset, place, json.loads(line)
