"""Reading JSON that is too large for memory, one member at a time.

Python's `json` writes NaN and lone surrogates. ijson refuses those, and cannot name the line of a fault, so this slides
a window over the file and leaves each member to `json` itself.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ragen_tasks.errors import InputError

MAX_MEMBER_CHARS = 4_000_000

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


class JsonStream:
    """The text from the reading position on: all that is left, or more than the largest member.

    Args:
        path: For error messages.
        file: Its text.
        max_chars: The limit of one member, by default `MAX_MEMBER_CHARS`.
    """

    def __init__(self, path: Path, file: TextIO, max_chars: int | None = None) -> None:
        self._path, self._file, self._max_chars = path, file, max_chars or MAX_MEMBER_CHARS
        self._text, self._at, self._line, self._ended = "", 0, 1, False
        self._entry = 0  # the member being read, since many files are one line

    def place(self) -> str:
        """The file and line of the reading position."""
        return f"{self._path}, line {self._line}" + (f", entry {self._entry}" if self._entry else "")

    def peek(self) -> str:
        """The next character that is not a space; at the end, nothing."""
        while True:
            self._fill()
            start = self._at
            self._advance(_SPACE.match(self._text, start).end())  # type: ignore[union-attr]  # it always matches
            if self._at == start:
                return self._text[start : start + 1]

    def items(self) -> Iterator[tuple[str, Any]]:
        """The place and value of each member of the list that comes next."""
        for place in self._members("[", "]"):
            yield place, self.value()

    def fields(self) -> Iterator[tuple[str, str]]:
        """The place and key of each member of the object that comes next. The caller reads its value."""
        for place in self._members("{", "}"):
            if self.peek() != '"':
                raise self.malformed("expected a key in double quotes")
            key = self.value()
            self._take(":")
            yield place, key

    def value(self) -> Any:
        """The value that comes next."""
        self.peek()
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            end = len(self._text) if error.msg.startswith("Unterminated") and not self._ended else error.pos
            if end - self._at <= self._max_chars:
                self._advance(error.pos)
                raise self.malformed(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        except (RecursionError, ValueError):
            raise self.malformed("it is nested too deeply, or a number is too long") from None
        if end - self._at > self._max_chars:
            raise InputError(f"{self.place()} has over {self._max_chars:,} characters. Shorten or remove it.")
        self._advance(end)
        return value

    def malformed(self, reason: str) -> InputError:
        """The error for a fault at the reading position."""
        return InputError(f"{self.place()} is not valid JSON ({reason}). Mend it, or get the file again if it was cut.")

    def _members(self, opening: str, closing: str) -> Iterator[str]:
        self._take(opening)
        number = 0
        while self.peek() != closing:
            number += 1
            self._entry = number
            yield self.place()
            if self._take("," + closing) == closing:
                return
        self._take(closing)

    def _take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self.malformed(f"expected {' or '.join(map(repr, marks))}" if mark else "it ends too soon")
        self._at += 1
        return mark

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        if not self._ended and len(self._text) - self._at < self._max_chars * 5 // 4:
            more = self._file.read(2 * self._max_chars)
            self._text, self._at, self._ended = self._text[self._at :] + more, 0, len(more) < 2 * self._max_chars
