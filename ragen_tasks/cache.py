"""The folder for downloads and whatever is built once, and how processes take turns at writing there."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants

from ragen_tasks.errors import InputError

CACHE_VARIABLE = "RAGEN_CACHE_DIR"

logger = logging.getLogger(__name__)


def cache_folder(part: str) -> Path:
    root = os.environ.get(CACHE_VARIABLE) or Path(constants.HF_ASSETS_CACHE) / "ragen-agent-eval"
    return Path(root).expanduser().absolute() / part


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Be the only process that writes in `folder`. One that is killed gives its turn up."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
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
