"""Keyword search."""

import logging
import re
import unicodedata
from collections.abc import Sequence

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN

from verl_ext.retrieval.base import Passage

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG itself, and would log every world's index

_STOP_WORDS = frozenset(STOPWORDS_EN)


class BM25Retriever:
    """BM25 over titles and texts, with English stemming. Ties go to the earlier passage."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._stemmer = Stemmer.Stemmer("english")
        self._index = bm25s.BM25(k1=0.9, b=0.4)  # Anserini's, as in Search-R1's BM25 index
        self._index.index([self._terms(f"{title} {text}") for title, text in passages], show_progress=False)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """For each query, at most `top_k` passages that share a term with it, the best first."""
        return [self._search(query, top_k) for query in queries]

    def _search(self, query: str, top_k: int) -> list[Passage]:
        terms = [term for term in self._terms(query) if term in self._index.vocab_dict]
        if not terms:
            return []
        scores = self._index.get_scores(terms)
        hits = np.flatnonzero(scores > 0)
        return [self._passages[i] for i in hits[np.argsort(-scores[hits], kind="stable")[:top_k]]]

    def _terms(self, text: str) -> list[str]:
        words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower())
        return self._stemmer.stemWords([word for word in words if word not in _STOP_WORDS])
