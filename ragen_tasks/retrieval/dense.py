"""Search by embeddings, in our index folders and in bare faiss files such as Search-R1's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

from ragen_tasks.data.passages import Passage
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Hit
from ragen_tasks.retrieval.corpus import Corpus
from ragen_tasks.retrieval.encoder import Encoder
from ragen_tasks.retrieval.settings import SEARCH_R1_ENCODER, RetrieverSettings
from ragen_tasks.retrieval.store import PROBE, Manifest, structure_path

#: (query vectors, k) -> scores and rows, each of shape (queries, k). A row of -1 is no hit.
VectorSearch = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

#: How many candidates for each hit an index with rounded vectors puts forward, to be scored exactly.
CANDIDATES = {"flat": 4, "hnsw": 4, "ivfpq": 20}
BLOCK_ROWS = 131_072
_QUERY_BATCH = 512
_PROBES = 5


class DenseIndex:
    """An index at `path` that has been checked against its corpus and encoder."""

    def __init__(self, corpus: Corpus, path: Path, settings: RetrieverSettings, encoder: Encoder | None = None) -> None:
        self.vectors: np.ndarray | None = None  # the exact ones, where the index has them; valid while it lives
        self._faiss: Any = None
        self._search: VectorSearch
        if path.is_dir():
            manifest = Manifest.read(path)
            kind = self._open_folder(path, manifest)
            self._encoder = encoder or Encoder(settings.encoder or manifest.encoder, settings.device)
            check_sources(path, manifest, corpus, self._encoder)
        else:
            kind = self._open_file(path, corpus)
            self._encoder = encoder or Encoder(settings.encoder or SEARCH_R1_ENCODER, settings.device)

        self._spare = CANDIDATES.get(kind, 1)
        self._description: dict[str, Any] = {"name": "faiss", "index": kind, "encoder": self._encoder.name}
        if kind == "flat" and self.vectors is not None:
            self._search = exact_search(self.vectors, settings.device)
        else:
            self._search, tuning = approximate_search(self._faiss, settings.nprobe, settings.ef_search)
            self._description |= tuning
        if not path.is_dir():
            self._probe(path, corpus)

    def rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        batches = (queries[start : start + _QUERY_BATCH] for start in range(0, len(queries), _QUERY_BATCH))
        return [hits for batch in batches for hits in self._nearest(self._encoder.queries(batch), top_k)]

    def describe(self) -> dict[str, Any]:
        return self._description

    def _nearest(self, queries: np.ndarray, top_k: int) -> list[list[Hit]]:
        return nearest(self._search, queries, top_k, self.vectors, self._spare)

    def _open_folder(self, folder: Path, manifest: Manifest) -> str:
        if manifest.kind not in (None, "flat"):
            self._faiss = read_faiss(structure_path(folder, str(manifest.kind)))
        counts = {manifest.stored_rows(folder), self._faiss.ntotal if self._faiss else manifest.passages}
        if manifest.kind is None or counts != {manifest.passages}:
            raise InputError(f"The index {folder} is unfinished. Run its `verl-ext index` command again to go on.")
        self.vectors = manifest.vectors(folder)
        return manifest.kind

    def _open_file(self, path: Path, corpus: Corpus) -> str:
        self._faiss = read_faiss(path)
        if self._faiss.ntotal != len(corpus):
            raise InputError(
                f"The index {path} has {self._faiss.ntotal:,} vectors, but {corpus.name} has {len(corpus):,} "
                "passages. Give the corpus that it was built from."
            )
        if hasattr(self._faiss, "id_map"):
            raise InputError(f"The index {path} has ids of its own. Its rows must be the corpus's lines, in order.")
        if not isinstance(self._faiss, faiss.IndexFlat):
            return type(self._faiss).__name__
        self.vectors = flat_vectors(self._faiss)
        return "flat"

    def _probe(self, path: Path, corpus: Corpus) -> None:
        """A bare file records neither its encoder nor its corpus, so see whether it holds some passages' vectors."""
        index, encoder = self._faiss, self._encoder
        fix = "Set `encoder` (--encoder) and `corpus` to those that it was built from."
        if index.d != encoder.dimension:
            raise InputError(f"{path} has {index.d} dimensions, but {encoder.name} gives {encoder.dimension}. {fix}")
        rows = np.linspace(0, len(corpus) - 1, min(len(corpus), _PROBES), dtype=int).tolist()
        # Search-R1 and FlashRAG encode `contents` as it stands, with or without quotes around the title.
        spelt = [Passage("", corpus.document(row)["contents"]) if corpus[row].title else corpus[row] for row in rows]
        fresh = encoder.passages(spelt)
        if isinstance(index, faiss.IndexFlat | faiss.IndexHNSWFlat):
            # Its builder may have cut long passages elsewhere.
            agrees = np.allclose((index.reconstruct_batch(rows) * fresh).sum(axis=1), 1, atol=0.03)
        else:  # its vectors are rounded, but most passages still find themselves
            found = zip(rows, self._nearest(fresh, 1), strict=True)
            agrees = sum(corpus[hit.row] == corpus[row] for row, hits in found for hit in hits) > len(rows) / 2
        if not agrees:
            raise InputError(f"{path} does not hold what {encoder.name} makes of {corpus.name}, line by line. {fix}")


def check_sources(folder: Path, manifest: Manifest, corpus: Corpus, encoder: Encoder) -> None:
    """Refuse other passages or another encoder than those that an index was built from."""
    if corpus.digest != manifest.corpus_digest:
        raise InputError(
            f"The index {folder} was built from other passages ({manifest.passages:,} in {manifest.corpus}) than "
            f"{corpus.name} holds now ({len(corpus):,}). Give that corpus, or index this one into a new folder."
        )
    # Judge by a vector, since a model can move to another name, and another model can take its name.
    if not (folder / PROBE).is_file() or not encoder.fit_to(np.fromfile(folder / PROBE, dtype="<f4")):
        raise InputError(
            f"The index {folder} was built with the encoder {manifest.encoder}, and {encoder.name} gives other vectors "
            "now. Use the encoder that built it, or delete the index and build it again."
        )


def read_faiss(path: Path) -> Any:
    """Vectors and graphs are mapped, so processes share them."""
    try:
        return faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC)
    except RuntimeError as error:
        raise InputError(
            f"{path} is not a whole faiss index. If it was published in parts, join them: cat part_* > e5_Flat.index. "
            f"faiss says: {str(error).rpartition(': ')[2]}"
        ) from None


def flat_vectors(index: Any) -> np.ndarray:
    """A view of a flat index's vectors, valid while the index lives."""
    return faiss.rev_swig_ptr(index.get_xb(), index.ntotal * index.d).reshape(index.ntotal, index.d)


def exact_search(vectors: np.ndarray, device: str) -> VectorSearch:
    """By faiss where the vectors lie, or by torch over a copy on `device`, which a GPU holds in half precision."""
    if device == "cpu":
        # faiss multiplies matrices only past this many query numbers, by default 128,000. That pays from four queries
        # on, and is nine times as fast for 128.
        tuning = faiss.cvar
        tuning.distance_compute_blas_threshold = min(tuning.distance_compute_blas_threshold, 4 * vectors.shape[1])
        return lambda queries, k: faiss.knn(queries, vectors, k, metric=faiss.METRIC_INNER_PRODUCT)

    dtype = torch.float32 if torch.device(device).type == "cpu" else torch.float16
    starts = range(0, len(vectors), BLOCK_ROWS)
    blocks = [torch.tensor(vectors[start : start + BLOCK_ROWS], dtype=dtype, device=device) for start in starts]

    def search(queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        asked = torch.tensor(queries, dtype=dtype, device=device)
        best = [(asked @ block.T).topk(min(k, len(block))) for block in blocks]
        scores, places = torch.cat([top.values for top in best], dim=1).topk(min(k, len(vectors)))
        rows = torch.cat([top.indices + start for top, start in zip(best, starts, strict=True)], dim=1)
        return scores.float().cpu().numpy(), rows.gather(1, places).cpu().numpy()

    return search


def approximate_search(index: Any, nprobe: int, ef_search: int) -> tuple[VectorSearch, dict[str, int]]:
    """The index's own search, and the settings that apply to it."""
    settings = {}
    if (lists := faiss.try_extract_index_ivf(index)) is not None:
        lists.nprobe = settings["nprobe"] = nprobe
    elif hasattr(index, "hnsw"):
        index.hnsw.efSearch = settings["ef_search"] = ef_search

    def search(queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        scores, rows = index.search(queries, k)
        return (1 - scores / 2 if index.metric_type == faiss.METRIC_L2 else scores), rows

    return search, settings


def nearest(
    search: VectorSearch, queries: np.ndarray, k: int, vectors: np.ndarray | None, spare: int
) -> list[list[Hit]]:
    """The best `k` for each query, ties by row. With `vectors`, `spare` times as many are found and scored exactly."""
    found = []
    for query, scores, rows in zip(queries, *search(queries, k if vectors is None else k * spare), strict=True):
        scores, rows = scores[rows >= 0], rows[rows >= 0]
        if vectors is not None:
            scores = (vectors[rows] * query).sum(axis=1)  # unlike BLAS, this gives equal vectors equal scores
        found.append([Hit(int(rows[i]), float(scores[i])) for i in np.lexsort((rows, -scores))[:k]])
    return found
