"""A corpus and its index in this process."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from ragen_tasks.data.cache import cache_path, file_stamp, writing_in
from ragen_tasks.data.documents import SUFFIXES, list_files
from ragen_tasks.data.passages import Passage
from ragen_tasks.errors import InputError, needing_extra
from ragen_tasks.retrieval.base import Hit, QueryCache, Ranker
from ragen_tasks.retrieval.bm25 import BM25Retriever
from ragen_tasks.retrieval.corpus import Corpus
from ragen_tasks.retrieval.settings import DEFAULT_ENCODER, RetrieverSettings
from ragen_tasks.retrieval.store import MANIFEST

logger = logging.getLogger(__name__)

#: Limits on what is indexed unasked. BM25 is built in memory, and encoding takes a CPU long.
MAX_UNINDEXED_BYTES, MAX_UNENCODED_PASSAGES = 2**30, 100_000


class LocalRetriever:
    """Threads may share it."""

    def __init__(self, corpus: Corpus, index: Ranker) -> None:
        self.corpus, self._index = corpus, index
        self._cache, self._lock = QueryCache(index.rank), threading.Lock()

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return [[self.corpus[hit.row] for hit in hits] for hits in self.rank(queries, top_k)]

    def rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        with self._lock:
            return self._cache(queries, top_k)

    def describe(self) -> dict[str, Any]:
        return {"corpus": self.corpus.describe(), "retriever": self._index.describe()}


_opened: LRUCache[tuple[Any, ...], LocalRetriever] = LRUCache(4)


def open_local(corpus: Corpus, settings: RetrieverSettings) -> LocalRetriever:
    """The retriever of these settings. The tasks of a group get the same one."""
    path = settings.index
    index_stamp = path and file_stamp(path / MANIFEST if (path / MANIFEST).is_file() else path)
    key = (file_stamp(corpus.path), index_stamp, *(getattr(settings, name) for name in RetrieverSettings.model_fields))
    if key not in _opened:
        if path is None and corpus.path.stat().st_size > MAX_UNINDEXED_BYTES:  # it was compressed
            raise _too_large(corpus.name)
        is_bm25 = settings.retriever == "bm25"
        index = BM25Retriever(corpus, settings.bm25_terms) if is_bm25 else _open_dense(corpus, settings)
        _opened[key] = LocalRetriever(corpus, index)
    return _opened[key]


def close_local() -> None:
    """Forget the retrievers that are open, so that each is freed once its tasks are."""
    _opened.clear()


def check_size(path: Path, settings: RetrieverSettings) -> None:
    """Refuse, before reading it, a corpus that is too large to do without an index."""
    files = [] if settings.index else list_files(path)
    if path.is_dir():  # a PDF's size says little of its text
        files = [file for file in files if file.suffix.lower() in set(SUFFIXES) - {".pdf", ".docx"}]
    if sum(file.stat().st_size for file in files if file.is_file()) > MAX_UNINDEXED_BYTES:
        raise _too_large(path)


def _too_large(corpus: Path | str) -> InputError:
    limit = "is larger than 1 GiB, the limit for BM25 and for indexing on first use"
    return InputError(f"{corpus} {limit}. {_index_it(corpus)}")


def _open_dense(corpus: Corpus, settings: RetrieverSettings) -> Ranker:
    if settings.index is None and len(corpus) > MAX_UNENCODED_PASSAGES:
        raise InputError(
            f"{corpus.name} has {len(corpus):,} passages, and only {MAX_UNENCODED_PASSAGES:,} are encoded on first "
            f"use. {_index_it(corpus.name)}"
        )
    with needing_extra("hf"):
        from ragen_tasks.retrieval.build import build_index
        from ragen_tasks.retrieval.dense import DenseIndex
        from ragen_tasks.retrieval.encoder import Encoder

    if settings.index is not None:
        return DenseIndex(corpus, settings.index, settings)
    encoder = Encoder(settings.encoder or DEFAULT_ENCODER, settings.device)
    folder = cache_path("faiss", f"{corpus.digest} {encoder.name} {encoder.prefixes}")
    with writing_in(folder.parent, folder.name):  # other workers wait, and then find nothing left to do
        if not folder.exists():
            logger.warning("Encoding the %d passages of %s, once, into %s.", len(corpus), corpus.name, folder)
        build_index(corpus, encoder, folder)
    return DenseIndex(corpus, folder, settings, encoder)


def _index_it(corpus: Path | str) -> str:
    return f"Run `verl-ext index {corpus} --out FOLDER`; then give it as `corpus`, with `index` and `retriever` faiss."
