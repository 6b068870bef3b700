"""Comparing texts by their words."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS
from rapidfuzz.distance import Indel

_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)


@lru_cache(maxsize=8192)
def terms(text: str) -> tuple[str, ...]:
    """The English stems of the words that are not stop words."""
    return stems(text, leave_out=_STOP_WORDS)


def stems(text: str, leave_out: frozenset[str] = frozenset()) -> tuple[str, ...]:
    """The English stems of the words, but for those to leave out."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower())
    return tuple(Stemmer.Stemmer("english", 0).stemWords([word for word in words if word not in leave_out]))


def rouge_l(a: Sequence[str], b: Sequence[str]) -> float:
    """ROUGE-L's F1 (Lin, 2004): twice the longest common subsequence, over the two lengths.

    >>> rouge_l(["a", "b", "c"], ["a", "x", "x", "x", "c"])
    0.5
    """
    return Indel.normalized_similarity(a, b) if a and b else 0.0


def share_a_run(a: Sequence[str], b: Sequence[str], length: int) -> bool:
    """Whether the same `length` terms stand in a row in both."""
    runs_a, runs_b = ({tuple(x[i : i + length]) for i in range(len(x) - length + 1)} for x in (a, b))
    return not runs_a.isdisjoint(runs_b)
