"""Building an index in steps that survive a kill."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.corpus import Corpus
from ragen_tasks.retrieval.dense import DenseIndex, check_sources
from ragen_tasks.retrieval.encoder import Encoder
from ragen_tasks.retrieval.settings import RetrieverSettings
from ragen_tasks.retrieval.store import MANIFEST, PROBE, VECTORS, IndexKind, Manifest, structure_path
from ragen_tasks.utils.atomic import replacing

ENCODE_ROWS = 1024  # passages in memory at a time, and the most that a kill loses
ADD_ROWS = 32_768
CHECKPOINT_SECONDS = 600
MIN_IVFPQ_PASSAGES = 1000
_POINTS_PER_LIST = 40  # faiss asks for 39 to place a centroid
_LOCK = "build.lock"


def build_index(
    corpus: Corpus, encoder: Encoder, folder: Path, kind: IndexKind = "flat", source: Path | None = None
) -> None:
    """Make `folder` an index of `kind`, going on from whatever an earlier call left there, of any kind.

    `source` is a flat faiss file that already holds the vectors, to copy them from.
    """
    if kind == "ivfpq" and len(corpus) < MIN_IVFPQ_PASSAGES:
        raise InputError(f"{len(corpus)} passages are too few to train IVF-PQ on. Use --kind flat.")
    if source and not source.is_file():
        raise InputError(f"{source} is not a file. Give --vectors a flat faiss index, such as e5_Flat.index.")
    given = DenseIndex(corpus, source, RetrieverSettings(), encoder) if source else None
    if given and given.vectors is None:
        raise InputError(f"{source} is not a flat index. Give --vectors one, or search this file as it is.")

    def vectors(rows: slice) -> np.ndarray:
        if given and given.vectors is not None:
            return given.vectors[rows]
        return encoder.passages([corpus[row] for row in range(len(corpus))[rows]])

    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = {path.name for path in folder.iterdir()} - {_LOCK, PROBE, "index.partial"}
        if others and MANIFEST not in others:
            raise InputError(f"{folder} holds other files. Give --out a new folder.")
        with FileLock(folder / _LOCK, timeout=0):
            manifest = _begin(corpus, encoder, folder)
            _store(vectors, folder, manifest)
            if kind != "flat":
                build_structure(manifest.vectors(folder), kind, structure_path(folder, kind))
            manifest.model_copy(update={"kind": kind}).write(folder)
    except Timeout:
        raise InputError(f"Another process is building {folder}. Wait for it, or give --out another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Mend that and run again to go on.") from None


def build_structure(vectors: np.ndarray, kind: str, path: Path) -> None:
    """Write the faiss index that finds candidates among `vectors`. Memory holds that index and one block."""
    index = faiss.read_index(str(path)) if path.exists() else _trained(vectors, kind)
    saved = time.monotonic()
    with tqdm(desc=f"Building {kind}", total=len(vectors), initial=index.ntotal, unit=" passages") as progress:
        while index.ntotal < len(vectors):
            index.add(vectors[index.ntotal : index.ntotal + ADD_ROWS])
            progress.update(index.ntotal - progress.n)
            if index.ntotal == len(vectors) or time.monotonic() - saved >= CHECKPOINT_SECONDS:
                with replacing(path) as partial, partial.open("wb") as file:
                    faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]
                saved = time.monotonic()


def _begin(corpus: Corpus, encoder: Encoder, folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        encoder.probe().astype("<f4").tofile(folder / PROBE)
        Manifest(
            passage_chars=corpus.passage_chars,
            encoder=encoder.name,
            dimension=encoder.dimension,
            corpus=corpus.name,
            passages=len(corpus),
            corpus_digest=corpus.digest,
        ).write(folder)
    manifest = Manifest.read(folder)
    check_sources(folder, manifest, corpus, encoder)
    return manifest


def _store(vectors: Callable[[slice], np.ndarray], folder: Path, manifest: Manifest) -> None:
    stored, total = manifest.stored_rows(folder), manifest.passages
    if stored == total:
        return
    done = min(stored, total) // ENCODE_ROWS * ENCODE_ROWS  # a kill may have torn the last block
    progress = tqdm(desc="Vectors", total=total, initial=done, unit=" passages")
    with (folder / VECTORS).open("ab") as file, progress:
        file.truncate(done * 4 * manifest.dimension)
        for start in range(done, total, ENCODE_ROWS):
            block = vectors(slice(start, start + ENCODE_ROWS))
            file.write(block.astype("<f4").tobytes())
            file.flush()
            os.fsync(file.fileno())
            progress.update(len(block))


def _trained(vectors: np.ndarray, kind: str) -> Any:
    """An empty index. L2 ranks unit vectors as the inner product does, and quantises E5's narrow cone far better."""
    count, dimension = vectors.shape
    lists = 2 ** int(math.log2(max(1, min(4 * math.sqrt(count), count / _POINTS_PER_LIST))))
    # 8 bits a dimension in the graph; 1 bit a dimension in the lists. Candidates are then scored from the vectors.
    recipe = "HNSW32,SQ8" if kind == "hnsw" else f"IVF{lists},PQ{dimension // 4}x4fsr"
    index = faiss.index_factory(dimension, recipe, faiss.METRIC_L2)
    sample = min(count, 65_536 if kind == "hnsw" else max(lists * _POINTS_PER_LIST, 16_384))
    index.train(vectors[np.sort(np.random.default_rng(0).choice(count, sample, replace=False))])
    return index
