"""Keyword search."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from ragen_tasks.data.cache import cached_folder
from ragen_tasks.data.passages import Passage
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Hit
from ragen_tasks.retrieval.corpus import Corpus
from ragen_tasks.retrieval.terms import Terms, any_script_terms, english_terms, terms_for

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG itself, and would log every world's index

_STOP_WORDS = frozenset(STOPWORDS_EN)
_SAMPLE = 1000
_PARAMETERS = {"k1": 0.9, "b": 0.4}  # Anserini's, as in Search-R1's BM25 index


class BM25Retriever:
    """BM25 over titles and texts, by `terms`. Only passages that share a term with the query are found.

    Ties go to the earlier passage. The index of a `Corpus` is cached, and mapped by each process that opens it.

    Args:
        passages: What is searched.
        terms: By default, `english` if a sample of the passages is nearly all ASCII, and else `any_script`.
    """

    def __init__(self, passages: Sequence[Passage], terms: Terms | None = None) -> None:
        self._passages = passages
        sample = range(0, len(passages), len(passages) // _SAMPLE + 1)
        self._kind = terms or terms_for(passages[row].text for row in sample)
        if isinstance(passages, Corpus):
            folder = cached_folder(
                f"bm25-{self._kind}", passages.digest, lambda to: self._build().save(to, show_progress=False)
            )
            self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        else:
            self._index = self._build()

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return [[self._passages[hit.row] for hit in hits] for hits in self.rank(queries, top_k)]

    def rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        return [self._rank(query, top_k) for query in queries]

    def describe(self) -> dict[str, Any]:
        return {"name": "bm25", **_PARAMETERS, "terms": self._kind}

    def _build(self) -> Any:
        ids: dict[str, int] = defaultdict(count().__next__)
        documents = [[ids[term] for term in self._terms(f"{title} {text}")] for title, text in self._passages]
        if not ids:
            raise InputError(f"{getattr(self._passages, 'name', 'The corpus')} has no words to search for.")
        index = bm25s.BM25(**_PARAMETERS)
        index.index((documents, dict(ids)), show_progress=len(documents) > 100_000)
        return index

    def _rank(self, query: str, top_k: int) -> list[Hit]:
        terms = [term for term in self._terms(query) if term in self._index.vocab_dict]
        if not terms:
            return []
        scores = self._index.get_scores(terms)
        rows = np.flatnonzero(scores > 0)
        if len(rows) > top_k:
            rows = rows[scores[rows] >= np.partition(scores[rows], -top_k)[-top_k]]
        return [Hit(int(row), float(scores[row])) for row in rows[np.argsort(-scores[rows], kind="stable")[:top_k]]]

    def _terms(self, text: str) -> list[str]:
        return (english_terms if self._kind == "english" else any_script_terms)(text, _STOP_WORDS)
