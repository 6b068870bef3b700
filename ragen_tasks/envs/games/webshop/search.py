"""The shop's search: BM25 from bm25s, with words and lengths as WebShop's Lucene index has them."""

import itertools
import logging
import re
from array import array
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN  # Lucene's 33
from bm25s.tokenization import Tokenized

from ragen_tasks.envs.games.webshop.catalogue import KeyTable
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.words import folded

K1, B = 0.9, 0.4
MAX_HITS = 50

# Unicode's word rules, in short: a mark joins two letters ("o'clock") or two digits ("4.25"), and an emoji is a word.
_WORD = re.compile(
    r"\w+(?:(?:(?<=[^\W\d_])[.:'\u2019](?=[^\W\d_])|(?<=\d)[.,;'\u2019](?=\d))\w+)*"
    r"|[©®™\u2600-\u27bf\u2b50\U0001f300-\U0001faff]"
)
_STOP_WORDS = frozenset(STOPWORDS_EN)

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG itself


def _words(text: str) -> list[str]:
    return _WORD.findall(folded(text))


def _stemmer() -> Stemmer.Stemmer:
    return Stemmer.Stemmer("porter", 0)  # threads must not share one


def _term(word: str, stemmer: Stemmer.Stemmer) -> str | None:
    """What the index holds for a word; for a stop word, nothing."""
    word = word[:-2] if word.endswith(("'s", "\u2019s")) else word
    if word in _STOP_WORDS:
        return None
    if len(word) <= 2:
        return word
    stem = stemmer.stemWord(word)
    # Lucene has two rules that Porter added later, by which "assembly" finds "assemble".
    if stem.endswith("bli"):
        return stemmer.stemWord(stem[:-1] + "e")
    return stem[:-1] if stem.endswith("logi") else stem


class _Numbering(dict[str, int]):
    """From a word to the number of its term, which is worked out once. A stop word has 0."""

    def __init__(self) -> None:
        self.terms = {"": 0}
        self._stemmer = _stemmer()

    def __missing__(self, word: str) -> int:
        number = self[word] = self.terms.setdefault(_term(word, self._stemmer) or "", len(self.terms))
        return number


class _Document(list[int]):
    """Term numbers. Its `len`, which bm25s weighs them by, is rounded as Lucene rounds a length to fit it in a byte."""

    def __len__(self) -> int:
        return _rounded(super().__len__())


def _rounded(length: int) -> int:
    excess = max(length - 24, 0)
    return length - excess % (1 << max(excess.bit_length() - 4, 0))


class IndexWriter:
    """Collects the terms of products, at four bytes each. bm25s reads it as a list of documents."""

    def __init__(self) -> None:
        self._numbering = _Numbering()
        self._terms, self._ends = array("I"), array("Q", [0])

    def add(self, product: Product) -> None:
        options = (text for name, values in product.options.items() for text in (name, *values))
        text = " ".join([product.title, product.description, *product.bullets[:1], *options])
        numbers = list(filter(None, map(self._numbering.__getitem__, _words(text))))
        self._terms.fromlist(numbers or [0])  # no query has 0; it keeps the mean length above nothing
        self._ends.append(len(self._terms))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[_Document]:
        return (_Document(self._terms[start:end]) for start, end in itertools.pairwise(self._ends))

    def write(self, folder: Path) -> None:
        # Lucene divides a rounded length by the mean of true lengths, and bm25s by the mean of those that it is given.
        # These k1 and b give k1 x (1 - b + b x length / mean) the value that it has in Lucene.
        shrinkage = sum(_rounded(end - start) for start, end in itertools.pairwise(self._ends)) / len(self._terms)
        k1 = K1 * (1 - B + B * shrinkage)
        index = bm25s.BM25(k1=k1, b=K1 * B * shrinkage / k1, method="lucene", csc_backend="scipy")
        index.index(Tokenized(ids=self, vocab=self._numbering.terms), show_progress=len(self) > 50_000)
        index.vocab_dict = {}  # the key table stands in for it
        index.save(folder)
        KeyTable.write(folder / "terms.npy", self._numbering.terms)


class SearchIndex:
    """With `unranked`, so many of the best hits come in the catalogue's order."""

    def __init__(self, folder: Path, unranked: int = 0) -> None:
        self._unranked = unranked
        self._bm25 = bm25s.BM25.load(folder, mmap=True, load_vocab=False)
        self._terms = KeyTable(folder / "terms.npy")
        #: The rows of the best products for a query. The rollouts of a goal often ask the same.
        self.search = lru_cache(maxsize=4096)(self._search)

    def scores(self, query: str) -> np.ndarray:
        """For each product. A repeated word counts each time."""
        stemmer = _stemmer()
        terms = filter(None, (_term(word, stemmer) for word in _words(query)))
        return self._bm25.get_scores_from_ids(self._terms.find(terms))

    def _search(self, query: str) -> tuple[int, ...]:
        scores = self.scores(query)
        least = np.partition(scores, -MAX_HITS)[-MAX_HITS] if len(scores) > MAX_HITS else 0
        rows = np.flatnonzero(scores >= least if least else scores)
        hits = rows[np.argsort(-scores[rows], kind="stable")[:MAX_HITS]].tolist()
        return (*sorted(hits[: self._unranked]), *hits[self._unranked :])
