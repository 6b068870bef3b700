"""Finding the stored vectors nearest to a query's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Hit

#: (query vectors, k) -> scores and rows, each of shape (queries, k). A row of -1 is no hit.
VectorSearch = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

#: How many candidates for each hit an index with rounded vectors puts forward, to be scored exactly.
CANDIDATES = {"flat": 4, "hnsw": 4, "ivfpq": 20}
BLOCK_ROWS = 131_072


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
