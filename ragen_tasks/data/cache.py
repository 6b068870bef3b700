"""The folder for downloads and whatever is built once, and how processes take turns at writing there."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants

from ragen_tasks.data.text import reading
from ragen_tasks.errors import InputError

CACHE_VARIABLE = "RAGEN_CACHE_DIR"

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
    try:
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
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror or error}. Set {CACHE_VARIABLE} to a writable folder with room."
        ) from None
