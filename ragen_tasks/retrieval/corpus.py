"""Corpus files, read from disk by offset."""

import hashlib
import mmap
import os
import tarfile
import weakref
from array import array
from collections.abc import Iterator, Mapping, Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ragen_tasks.episode.text import valid_unicode
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Passage, RetrieverError
from ragen_tasks.retrieval.cache import cached_folder
from ragen_tasks.utils.cache import file_stamp
from ragen_tasks.utils.files import MAX_LINE_CHARS, is_blank, parse_line, reading

_FIX = "A corpus has one JSON object on each line, in UTF-8, or is a folder of text and Markdown documents."
_TEXT_KEYS = ("contents", "text", "paragraph_text")


class Corpus(Sequence[Passage]):
    """The passages of a JSONL file. Only their offsets are held, and processes share those.

    The first opening checks every row. `digest` covers the titles and texts in order, and not how they were saved.
    """

    def __init__(self, path: Path, name: str | None = None, pooled: bool = False) -> None:
        """`name` is where the passages came from, if `path` is a cached copy."""
        self.path, self.name, self.pooled = path, name or str(path), pooled
        stamp = file_stamp(path)
        if not path.is_file():
            raise InputError(f"{path} is not a file. {_FIX}")
        table = cached_folder("offsets", stamp, lambda folder: _scan(path, folder))
        self.digest = (table / "digest").read_text()
        self._offsets = np.load(table / "offsets.npy", mmap_mode="r")
        self._file = os.open(path, os.O_RDONLY)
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
        titled = passage.title and not fields.get("title")
        contents = fields["contents"] if titled else f'"{passage.title}"\n{passage.text}'
        return {"id": str(row), **fields, "contents": contents}

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "pooled": self.pooled, "passages": len(self), "digest": self.digest}

    def _row(self, row: int) -> dict[str, Any]:
        row = range(len(self))[row]
        start, end = self._offsets[row : row + 2].tolist()
        if self._state() != self._opened_as:
            raise RetrieverError(f"{self.path} changed while it was being searched. Start again.")
        line = self._bytes[start:end].decode()
        return parse_line(line[: line.rindex("}") + 1], self.name)  # without the blank lines that follow it

    def _state(self) -> tuple[int, int]:
        stat = os.fstat(self._file)
        return stat.st_size, stat.st_mtime_ns


def passage_of(row: Mapping[str, Any], place: str) -> Passage:
    """The passage in a corpus row, or in a document from a server."""
    key = next((key for key in _TEXT_KEYS if isinstance(row.get(key), str) and row[key].strip()), None)
    if key is None:
        raise InputError(f'{place} has no passage. Put its text under "contents" or "text". Its keys: {list(row)}.')
    title, body = valid_unicode(" ".join(str(row.get("title") or "").split())), valid_unicode(row[key]).strip()
    # Search-R1 and FlashRAG begin `contents` with a line for the title, perhaps in quotes.
    first, newline, rest = (part.strip(" \r") for part in body.partition("\n"))
    first = first[1:-1] if first.startswith('"') and first.endswith('"') else first
    if key == "contents" and newline and title in ("", first, first.strip('"')):
        return Passage(first, rest.strip())
    return Passage(title, body)


def _scan(path: Path, folder: Path) -> None:
    """Write where each row starts, then where the last one ends."""
    offsets, digest = array("q"), hashlib.sha256()
    with reading(path):
        start, end = _span(path)
        for number, (offset, line) in enumerate(_lines(path, start, end), start=1):
            if not is_blank(line):
                place = f"{path}, line {number}"
                title, text = passage_of(parse_line(line, place, _FIX), place)
                digest.update(f"{len(title)} {len(text)} {title}{text}".encode())
                offsets.append(offset)
    if not offsets:
        raise InputError(f"{path} holds no passages. {_FIX}")
    offsets.append(end)
    np.save(folder / "offsets.npy", np.frombuffer(offsets, dtype=np.int64))
    (folder / "digest").write_text(digest.hexdigest()[:16])


def _span(path: Path) -> tuple[int, int]:
    """The bytes that hold the rows. Search-R1's wiki-18.jsonl is, despite its name, a tar archive of one file."""
    with path.open("rb") as file:
        head = file.read(263)
    if head.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is compressed, so it cannot be read by offset. Unpack it: gzip -d {path}")
    if head[257:] not in (b"ustar\0", b"ustar ") or b"\0" not in head:
        return 0, path.stat().st_size
    try:
        with tarfile.open(path, "r:") as archive:
            [member] = (member for member in archive if member.isfile())
    except (tarfile.TarError, ValueError):
        raise InputError(f"{path} is a tar archive, but not a whole one of one file. Fetch or unpack it.") from None
    return member.offset_data, member.offset_data + member.size


def _lines(path: Path, start: int, end: int) -> Iterator[tuple[int, str]]:
    """Each line with its offset. Bytes that are not UTF-8 become surrogates, for `parse_line` to name."""
    progress = tqdm(desc=f"Reading {path.name}", total=end - start, unit="B", unit_scale=True, delay=5)
    with path.open("rb") as raw, progress:
        raw.seek(start)
        file = TextIOWrapper(raw, encoding="latin-1", newline="")  # one character a byte, and any line ending
        while line := file.readline(min(MAX_LINE_CHARS + 1, end - start)):
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"{path} has a line of over {MAX_LINE_CHARS:,} bytes at byte {start:,}. {_FIX}")
            yield start, line.encode("latin-1").decode(errors="surrogateescape")
            start += len(line)
            progress.update(len(line))
