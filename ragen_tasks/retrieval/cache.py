"""What is computed once and kept: on disk for all processes, and in memory for repeated queries."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Generic, TypeVar

from cachetools import LRUCache

from ragen_tasks.data.cache import cache_folder, writing_in
from ragen_tasks.data.findings import Findings
from ragen_tasks.data.text import current_encoding
from ragen_tasks.utils.atomic import replacing

#: Part of every cached folder's path. Raise it when what they hold, or how it is computed, changes.
FORMAT_VERSION = 1

Found = TypeVar("Found")


def cache_path(kind: str, key: str) -> Path:
    """Where the cache keeps one thing."""
    return cache_folder("retrieval") / f"v{FORMAT_VERSION}" / kind / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]


def cached_folder(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled. Of several processes one fills it, and none sees it half full."""
    folder = cache_path(kind, key)
    if not folder.is_dir():
        with writing_in(folder.parent, folder.name):
            if not folder.is_dir():
                with replacing(folder) as draft:
                    draft.mkdir()
                    fill(draft)
    return folder


def cached_reading(kind: str, key: str, fill: Callable[[Path, Findings], None]) -> tuple[Path, Findings]:
    """`cached_folder` for what is made of a user's files. Later runs get the first one's findings too."""

    def fill_and_record(folder: Path) -> None:
        fill(folder, findings := Findings())
        (folder / "findings.json").write_text(json.dumps(asdict(findings)))

    folder = cached_folder(kind, f"{current_encoding.get()} {key}", fill_and_record)
    return folder, Findings(**json.loads((folder / "findings.json").read_text()))


class QueryCache(Generic[Found]):
    """Passes on only the queries that it has not met, each once, in one call. It is not thread-safe."""

    def __init__(self, search: Callable[[Sequence[str], int], list[Found]], size: int = 20_000) -> None:
        self._search = search
        self._found: LRUCache[tuple[str, int], Found] = LRUCache(size)

    def __call__(self, queries: Sequence[str], top_k: int) -> list[Found]:
        found = {query: self._found[query, top_k] for query in queries if (query, top_k) in self._found}
        if new := [query for query in dict.fromkeys(queries) if query not in found]:
            for query, result in zip(new, self._search(new, top_k), strict=True):
                found[query] = self._found[query, top_k] = result
        return [found[query] for query in queries]
