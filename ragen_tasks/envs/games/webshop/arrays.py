"""Arrays on disk that processes share."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def map_array(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))  # a plain view is quicker to index than a memmap


class KeyTable:
    """From strings to their numbers, by sorted 64-bit hashes. A dict of millions of keys would fill every process."""

    def __init__(self, path: Path) -> None:
        self._hashes, self._numbers = map_array(path)

    @staticmethod
    def write(path: Path, keys: Iterable[str]) -> None:
        """Number the keys from 0, in order."""
        hashes = _hashes(keys)
        order = np.argsort(hashes)
        np.save(path, np.stack([hashes[order], order.astype(np.int64)]))

    def find(self, keys: Iterable[str]) -> list[int]:
        """The numbers of those keys that are in the table."""
        hashes = _hashes(keys)
        at = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        return self._numbers[at[self._hashes[at] == hashes]].tolist()


def _hashes(keys: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), dtype="<i8")
