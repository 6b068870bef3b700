"""Products on disk, one JSON list a line, and arrays that processes share. Both are read as they are needed."""

import hashlib
import json
import mmap
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from ragen_tasks.envs.games.webshop.records import Product, clean_asin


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


def write_catalogue(folder: Path, products: Iterable[Product]) -> Iterator[Product]:
    """Store the products, and pass each on, so that one reading of the source serves every part of the store."""
    offsets, asins, digest = array("q", [0]), [], hashlib.sha256()
    with (folder / "products.jsonl").open("wb") as file:
        for product in products:
            line = json.dumps(product, separators=(",", ":")).encode() + b"\n"
            digest.update(line)
            offsets.append(offsets[-1] + file.write(line))
            asins.append(product.asin)
            yield product
    np.save(folder / "offsets.npy", offsets)
    KeyTable.write(folder / "asins.npy", asins)
    (folder / "products.sha256").write_text(digest.hexdigest())


class Catalogue:
    """Products by row, which is their order in the source."""

    def __init__(self, folder: Path) -> None:
        with (folder / "products.jsonl").open("rb") as file:
            self._lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._offsets = map_array(folder / "offsets.npy")
        self._asins = KeyTable(folder / "asins.npy")
        #: Of the cleaned products, so it does not depend on how or where the files were saved.
        self.sha256 = (folder / "products.sha256").read_text()
        self.product = lru_cache(maxsize=4096)(self._product)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def row(self, asin: str) -> int | None:
        return next(iter(self._asins.find([clean_asin(asin)])), None)

    def _product(self, row: int) -> Product:
        return Product(*json.loads(self._lines[self._offsets[row] : self._offsets[row + 1]]))
