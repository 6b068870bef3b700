"""Reading users' text files."""

import gzip
import json
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

import charset_normalizer

from ragen_tasks.errors import InputError

logger = logging.getLogger(__name__)

MAX_LINE_CHARS = 16_000_000
SAMPLE_BYTES = 2**24
GZIP = b"\x1f\x8b"

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # given every choice, charset-normalizer misreads short Western files
_MAX_CHAOS = 0.2  # its default: text in another code page looks more chaotic than this
_JSON_LINES = "Save the file in UTF-8, with one JSON object on each line."


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn the system's refusal into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A file's content, unpacked if it is gzipped."""
    with reading(path), path.open("rb") as file:
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(GZIP) else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is not a complete gzip file ({error}). Fetch or pack it again.") from None


@contextmanager
def open_text(path: Path, warn: Callable[[str], None] = logger.warning, only_ascii: bool = False) -> Iterator[TextIO]:
    """A user's text file, without a byte-order mark and with every line ending as a newline.

    Args:
        path: In UTF-8, UTF-16 or Windows-1252, gzipped or not. Its first `SAMPLE_BYTES` decide which.
        warn: Is told if it is not UTF-8.
        only_ascii: Whether nothing but its ASCII characters matter, so that any other code page will do too.
    """
    with open_bytes(path) as file:
        encoding = _encoding(file.read(SAMPLE_BYTES), only_ascii)
        if encoding is None:
            raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save the file in UTF-8.")
        if encoding != "utf_8" and not only_ascii:
            warn(f"{path} is not UTF-8, and was read as {encoding}. If letters come out wrong, save it in UTF-8.")
        file.seek(0)
        try:
            yield TextIOWrapper(file, "utf_8_sig" if encoding == "utf_8" else encoding)
        except UnicodeError as error:
            raise InputError(f"{path} begins as {encoding}, but changes ({error}). Save it all in UTF-8.") from None


def _encoding(sample: bytes, only_ascii: bool) -> str | None:
    encodings = [*_ENCODINGS, "latin_1"] if only_ascii else _ENCODINGS
    end = len(sample)
    if end == SAMPLE_BYTES:  # it must not end within a character
        end = next((at for at in range(end, 0, -2) if sample[at - 2 : at].isascii()), end)
    # The library's own ranking can put a code page above valid UTF-8, so it lists all that fit, and our order decides.
    matches = charset_normalizer.from_bytes(
        sample[:end], cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    fitting = [match for match in matches if only_ascii or match.encoding != "cp1252" or match.chaos < _MAX_CHAOS]
    return next((name for name in encodings for match in fitting if name in match.could_be_from_charset), None)


def read_jsonl(path: Path, exact_keys: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with its place ("FILE, line N") for error messages.

    Blank lines, byte-order marks and any line ending are accepted. Keys are made plain, unless `exact_keys`.
    """
    with reading(path), path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
            place = f"{path}, line {number}"
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"{place} has over {MAX_LINE_CHARS:,} characters. {_JSON_LINES}")
            if not is_blank(line):
                yield place, parse_line(line, place, exact_keys=exact_keys)


def is_blank(line: str) -> bool:
    return not line.lstrip("\ufeff").strip()


def parse_line(line: str, place: str, fix: str = _JSON_LINES, exact_keys: bool = False) -> dict[str, Any]:
    """One line's object, with plain keys. Bytes that were not UTF-8 stand in `line` as surrogates.

    Any line may start with a byte-order mark, as it does where files were joined.
    """
    try:
        line.encode()
        row = json.loads(line.strip().lstrip("\ufeff"))
    except UnicodeEncodeError:
        raise InputError(f"{place} is not UTF-8 text. {fix}") from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place} is not valid JSON ({reason}). {fix}") from None
    if not isinstance(row, dict):
        raise InputError(f"{place} holds a {type(row).__name__}, not an object. {fix}")
    return row if exact_keys else plain_keys(row, place)


def plain_keys(row: Mapping[str, Any], place: str) -> dict[str, Any]:
    """The row with its keys trimmed and in lower case. Tables that were merged have both spellings, and one is null."""
    plain: dict[str, Any] = {}
    for key, value in row.items():
        name = key.strip().lower()
        if plain.get(name) is None:
            plain[name] = value
        elif value is not None and value != plain[name]:
            raise InputError(f"{place} has two values for {name!r}, under keys that differ only in case. Remove one.")
    return plain
