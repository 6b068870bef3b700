"""Reading users' text files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ragen_tasks.errors import InputError

MAX_LINE_CHARS = 16_000_000

_JSON_LINES = "Save the file in UTF-8, with one JSON object on each line."


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn the system's refusal into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


def read_text(path: Path) -> str:
    """A UTF-8 file, without a byte-order mark and with every line ending as a newline."""
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file in UTF-8.") from None


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with its place ("FILE, line N") for error messages.

    Blank lines, byte-order marks and any line ending are accepted.
    """
    with reading(path), path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
            place = f"{path}, line {number}"
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"{place} has over {MAX_LINE_CHARS:,} characters. {_JSON_LINES}")
            if not is_blank(line):
                yield place, parse_line(line, place)


def is_blank(line: str) -> bool:
    return not line.lstrip("\ufeff").strip()


def parse_line(line: str, place: str, fix: str = _JSON_LINES) -> dict[str, Any]:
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
    return plain_keys(row, place)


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
