"""The folder for downloads and whatever is built once, and how processes take turns at writing there."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants

from ragen_tasks.data.text import reading
from ragen_tasks.utils.atomic import os_errors_as, replacing

CACHE_VARIABLE = "RAGEN_CACHE_DIR"
#: Part of every `cache_path`. Raise it when what those folders hold, or how it is computed, changes.
FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


def cache_folder(part: str) -> Path:
    root = os.environ.get(CACHE_VARIABLE) or Path(constants.HF_ASSETS_CACHE) / "ragen-agent-eval"
    return Path(root).expanduser().absolute() / part


def file_stamp(path: Path) -> str:
    """Text that changes whenever the file does. Reading gigabytes to find that out would take too long."""
    with reading(path):
        stat = path.stat()
    # Copies and archives restore the time of modification, but nothing restores the time of change.
    return f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


@contextmanager
def writing_in(folder: Path, part: str = "") -> Iterator[None]:
    """Be the only process that writes in `folder`, or that `part` of it. One that is killed gives its turn up."""
    with os_errors_as(f"Cannot write in {folder}", f"Set {CACHE_VARIABLE} to a writable folder with room."):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{part}.lock")
        try:
            lock.acquire(timeout=5)
        except Timeout:
            logger.warning("Waiting for another process that is writing in %s.", folder)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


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
