"""Reading a JSON list or object that is too large for memory, one member at a time.

WebShop's files were written by Python's `json`, which allows NaN and lone surrogates. ijson refuses those, and cannot
name the line of a fault, so this slides a window over the file and leaves each member to `json` itself.
"""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from ragen_tasks.errors import InputError
from ragen_tasks.utils.files import reading

MAX_MEMBER_CHARS = 4_000_000

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\r\n]*")


def read_list(path: Path) -> Iterator[tuple[str, Any]]:
    """Each member of a list, with its place for error messages."""
    for window in _members(path, "[", "]"):
        yield window.place(), window.value()


def read_object(path: Path) -> Iterator[tuple[str, str, Any]]:
    """The place, key and value of each member of an object."""
    for window in _members(path, "{", "}"):
        if window.peek() != '"':
            raise window.malformed("expected a key in double quotes")
        place, key = window.place(), window.value()
        window.take(":")
        yield place, key, window.value()


def _members(path: Path, opening: str, closing: str) -> Iterator["_Window"]:
    """The window, once at the start of each member. The caller reads the member."""
    with reading(path):
        size = path.stat().st_size
        with (
            path.open("rb") as file,
            tqdm(desc=f"Reading {path.name}", total=size, unit="B", unit_scale=True, delay=2, leave=False) as progress,
        ):
            window = _Window(path, file, progress)
            if (first := window.peek()) != opening:
                found = {"": "is empty", "<": "is a web page"}.get(first, f"starts with {first!r}")
                raise InputError(f"{path} {found}. It must be JSON of the form {opening}...{closing}. Get it again.")
            window.take(opening)
            more = window.peek() != closing
            if not more:
                window.take(closing)
            while more:
                window.number += 1
                window.peek()
                yield window
                more = window.take("," + closing) == ","
            if window.peek():
                raise window.malformed(f"there is more after the closing {closing}")


class _Window:
    """The text from the reading position on: all that is left, or more than the largest member."""

    def __init__(self, path: Path, file: BinaryIO, progress: tqdm) -> None:
        self.number = 0  # of the member being read
        self._path, self._file, self._progress = path, file, progress
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(file.read(4)))()
        file.seek(0)
        self._text, self._at, self._line, self._ended = "", 0, 1, False

    def place(self) -> str:
        return f"{self._path}, line {self._line}" + (f", entry {self.number}" if self.number else "")

    def malformed(self, reason: str) -> InputError:
        return InputError(f"{self.place()} is not valid JSON ({reason}). Mend it, or get the file again if it was cut.")

    def peek(self) -> str:
        """The next character that is not a space; at the end, nothing."""
        while True:
            self._fill()
            start = self._at
            self._advance(_SPACE.match(self._text, start).end())  # type: ignore[union-attr]  # it always matches
            if self._at == start:
                return self._text[start : start + 1]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self.malformed(f"expected {' or '.join(map(repr, marks))}" if mark else "it ends too soon")
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            end = len(self._text) if error.msg.startswith("Unterminated") and not self._ended else error.pos
            if end - self._at <= MAX_MEMBER_CHARS:
                self._advance(error.pos)
                raise self.malformed(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        except (RecursionError, ValueError):
            raise self.malformed("it is nested too deeply, or a number is too long") from None
        if end - self._at > MAX_MEMBER_CHARS:
            raise InputError(f"{self.place()} has over {MAX_MEMBER_CHARS:,} characters. Shorten or remove it.")
        self._advance(end)
        return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        while not self._ended and len(self._text) - self._at < 2 * MAX_MEMBER_CHARS:
            data = self._file.read(2 * MAX_MEMBER_CHARS)
            self._progress.update(len(data))
            self._ended = not data
            try:
                self._text, self._at = self._text[self._at :] + self._decoder.decode(data, self._ended), 0
            except UnicodeDecodeError as error:
                line = self._line + self._text.count("\n", self._at) + error.object.count(b"\n", 0, error.start)
                raise InputError(f"{self._path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
