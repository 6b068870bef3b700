"""Finding passages for queries. Nothing here imports torch or faiss until a faiss retriever is opened."""

from verl_ext.retrieval.base import Passage, Retriever, RetrieverError
from verl_ext.retrieval.bm25 import BM25Retriever
from verl_ext.retrieval.client import HttpRetriever
from verl_ext.retrieval.corpus import Corpus
from verl_ext.retrieval.local import LocalRetriever, open_local
from verl_ext.retrieval.settings import RetrieverSettings

__all__ = [
    "BM25Retriever",
    "Corpus",
    "HttpRetriever",
    "LocalRetriever",
    "Passage",
    "Retriever",
    "RetrieverError",
    "RetrieverSettings",
    "open_local",
]
