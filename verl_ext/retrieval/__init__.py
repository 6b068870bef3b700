"""Finding passages for queries."""

from verl_ext.retrieval.base import Passage, Retriever
from verl_ext.retrieval.bm25 import BM25Retriever
from verl_ext.retrieval.corpus import read_corpus

__all__ = ["BM25Retriever", "Passage", "Retriever", "read_corpus"]
