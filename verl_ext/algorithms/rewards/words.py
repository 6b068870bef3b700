"""Comparing texts by their words."""

from collections.abc import Sequence
from functools import lru_cache

from bm25s.stopwords import STOPWORDS_EN_PLUS
from rapidfuzz.distance import Indel

from ragen_tasks.retrieval.terms import any_script_terms

_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)


@lru_cache(maxsize=8192)
def terms(text: str) -> tuple[str, ...]:
    """The search terms of the words that are not stop words."""
    return stems(text, leave_out=_STOP_WORDS)


def stems(text: str, leave_out: frozenset[str] = frozenset()) -> tuple[str, ...]:
    """The terms by which BM25 searches the words, but for those to leave out."""
    return tuple(any_script_terms(text, leave_out))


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
