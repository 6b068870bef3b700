"""The members of WebShop's JSON files, which are too large for memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ragen_tasks.data.json_stream import JsonStream
from ragen_tasks.data.text import open_text
from ragen_tasks.errors import InputError


def read_list(path: Path) -> Iterator[tuple[str, Any]]:
    """Each member of a list, with its place for error messages."""
    with _opened(path, "[", "]") as stream:
        yield from tqdm(stream.items(), f"Reading {path.name}", unit=" entries", delay=2, leave=False)


def read_object(path: Path) -> Iterator[tuple[str, str, Any]]:
    """The place, key and value of each member of an object."""
    with _opened(path, "{", "}") as stream:
        for place, key in tqdm(stream.fields(), f"Reading {path.name}", unit=" entries", delay=2, leave=False):
            yield place, key, stream.value()


@contextmanager
def _opened(path: Path, opening: str, closing: str) -> Iterator[JsonStream]:
    with open_text(path) as file:
        stream = JsonStream(path, file)
        if (first := stream.peek()) != opening:
            found = {"": "is empty", "<": "is a web page"}.get(first, f"starts with {first!r}")
            raise InputError(f"{path} {found}. It must be JSON of the form {opening}...{closing}. Get it again.")
        yield stream
        if stream.peek():
            raise stream.malformed(f"there is more after the closing {closing}")
