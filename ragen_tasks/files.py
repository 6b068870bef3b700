"""Reading users' text files, and sparing their folders."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ragen_tasks.errors import InputError

MAX_LINE_CHARS = 16_000_000


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with its place ("FILE, line N") for error messages.

    Keys are lower-cased and trimmed. Blank lines, a byte-order mark and any line ending are accepted.
    """
    try:
        # Bytes that are not UTF-8 become surrogates, so that the error can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
                place = f"{path}, line {number}"
                _check_line(line, place)
                if line.strip():
                    yield place, _parse_object(line, place)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    """A UTF-8 file, without a byte-order mark and with every line ending as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file in UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def is_in_use(folder: Path) -> bool:
    """Whether anything but an empty folder is there."""
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def plain_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with its keys trimmed and in lower case."""
    return {key.strip().lower(): value for key, value in row.items()}


def _check_line(line: str, place: str) -> None:
    if len(line) > MAX_LINE_CHARS:
        raise InputError(f"{place} has over {MAX_LINE_CHARS:,} characters. Put one JSON object on each line.")
    try:
        line.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place} is not UTF-8 text. Save the file as JSON Lines in UTF-8.") from None


def _parse_object(text: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place} is not valid JSON ({reason}). Put one JSON object on each line.") from None
    if not isinstance(row, dict):
        raise InputError(f"{place} holds a {type(row).__name__}, not an object. Put one JSON object on each line.")
    return plain_keys(row)
