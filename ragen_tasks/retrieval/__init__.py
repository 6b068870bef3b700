"""Finding passages for queries. Nothing here imports torch or faiss until a faiss retriever is opened."""

from ragen_tasks.data.passages import Passage
from ragen_tasks.retrieval.base import Retriever, RetrieverError
from ragen_tasks.retrieval.bm25 import BM25Retriever
from ragen_tasks.retrieval.client import HttpRetriever
from ragen_tasks.retrieval.corpus import Corpus, open_corpus
from ragen_tasks.retrieval.local import LocalRetriever, open_local
from ragen_tasks.retrieval.settings import RetrieverSettings

__all__ = [
    "BM25Retriever",
    "Corpus",
    "HttpRetriever",
    "LocalRetriever",
    "Passage",
    "Retriever",
    "RetrieverError",
    "RetrieverSettings",
    "open_corpus",
    "open_local",
]
