"""Reading users' text files."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TextIO, cast

from pydantic import AfterValidator

from ragen_tasks.errors import InputError
from ragen_tasks.utils.atomic import os_errors_as

MAX_LINE_CHARS = 16_000_000
GZIP = b"\x1f\x8b"

_NAME_IT = (
    "Save it in UTF-8, or name its encoding with the task key `encoding` (in a command, --encoding). Excel and Notepad "
    "write cp1252 in Western Europe and the Americas, cp1250 in Central Europe, cp1251 for Cyrillic and gbk in China."
)
_JSON_LINES = "Save the file in UTF-8, with one JSON object on each line."

#: What `named_encoding` has set.
current_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)


def text_encoding(name: str) -> str:
    """Python's name of an encoding, or a `ValueError`."""
    try:
        return "".encode(name).decode(name) + codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"there is no encoding {name!r}. Give one such as cp1252 or gbk") from None


Encoding = Annotated[str, AfterValidator(text_encoding)]


@contextmanager
def named_encoding(name: str | None) -> Iterator[None]:
    """Within this, files that are not UTF-8 and have no byte-order mark are read in that encoding."""
    token = current_encoding.set(name or current_encoding.get())
    try:
        yield
    finally:
        current_encoding.reset(token)


def reading(path: Path | str) -> AbstractContextManager[None]:
    """Turn the system's refusal into a message."""
    return os_errors_as(f"Cannot read {path}", "Check the path.")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A file's content, unpacked if it is gzipped."""
    with reading(path), path.open("rb") as file:
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(GZIP) else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is not a complete gzip file ({error}). Fetch or pack it again.") from None


@contextmanager
def open_text(path: Path, only_ascii: bool = False) -> Iterator[TextIO]:
    """A user's text file, without a byte-order mark and with every line ending as a newline.

    Args:
        path: In UTF-8, in what its byte-order mark says, or in the `named_encoding`. It may be gzipped.
        only_ascii: Whether nothing but its ASCII characters matter, so that any code page will do.
    """
    with open_bytes(path) as file:
        encoding: str = json.detect_encoding(file.read(4))
        if encoding == "utf-8" and (named := current_encoding.get()) and _first_bad_line(file, encoding):
            encoding = named  # a task's other files may well be UTF-8
        file.seek(0)
        text = TextIOWrapper(file, encoding, "replace" if only_ascii else "strict")
        try:
            yield text
        except UnicodeError:
            line = _first_bad_line(file, encoding)
            raise InputError(f"{path}, line {line} is not {encoding.upper()} text. {_NAME_IT}") from None


def _first_bad_line(file: BinaryIO, encoding: str) -> int | None:
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        while block := file.read(2**20):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def read_jsonl(path: Path, exact_keys: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with its place ("FILE, line N") for error messages.

    Blank lines, byte-order marks and any line ending are accepted. Keys are made plain, unless `exact_keys`.
    """
    with reading(path), path.open(encoding="utf-8", errors="surrogateescape") as file:
        for place, line in placed_lines(path, file):
            if not is_blank(line):
                yield place, parse_line(line, place, exact_keys)


def lines_of(file: TextIO) -> Iterator[str]:
    """The lines, of which one that passes `MAX_LINE_CHARS` comes in pieces and so cannot fill the memory."""
    return iter(lambda: file.readline(MAX_LINE_CHARS + 1), "")


def placed_lines(path: Path, file: TextIO) -> Iterator[tuple[str, str]]:
    """Each line of JSON Lines, after its place."""
    for number, line in enumerate(lines_of(file), start=1):
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"{path}, line {number} has over {MAX_LINE_CHARS:,} characters. Shorten or remove it.")
        yield f"{path}, line {number}", line


def is_blank(line: str) -> bool:
    return not line.lstrip("\ufeff").strip()


def parse_line(line: str, place: str, exact_keys: bool = False) -> dict[str, Any]:
    """One line's object, with plain keys. Bytes that were not UTF-8 stand in `line` as surrogates.

    Any line may start with a byte-order mark, as it does where files were joined.
    """
    try:
        line.encode()
        row = json.loads(line.strip().lstrip("\ufeff"))
    except UnicodeEncodeError:
        raise InputError(f"{place} is not UTF-8 text. {_NAME_IT}") from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place} is not valid JSON ({reason}). {_JSON_LINES}") from None
    if not isinstance(row, dict):
        raise InputError(f"{place} holds a {type(row).__name__}, not an object. {_JSON_LINES}")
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
