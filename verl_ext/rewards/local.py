"""Judges that need no server. They rate passages, and a pop by the passages that it removes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ragen_tasks.episode.memory import BACKTRACK
from ragen_tasks.retrieval import Passage
from verl_ext.rewards.cases import Case, PassageCase, Search, StepsPop
from verl_ext.rewards.steps import rate_steps
from verl_ext.rewards.words import terms

_TERMS_OF_A_FACT = 4  # a summary that keeps so many of a long sentence's terms has kept the sentence


class LocalJudge(ABC):
    """A search is as good as its best passage. A backtrack is as good as that is bad, up to 1/2: it only undoes a miss.

    A summary earns the share of its terms that the question or a passage has, times how much it keeps of one sentence
    of a relevant passage.
    """

    @abstractmethod
    def relevance(self, cases: Sequence[PassageCase]) -> list[list[float]]:
        """A number from 0 to 1 for each passage of each case."""

    def rate(self, cases: Sequence[Case]) -> list[float]:
        ratings: dict[Case, float] = {case: rate_steps(case) for case in cases if isinstance(case, StepsPop)}
        if with_passages := [case for case in cases if isinstance(case, PassageCase)]:
            for case, relevance in zip(with_passages, self.relevance(with_passages), strict=True):
                ratings[case] = _rating(case, relevance)
        return [ratings[case] for case in cases]


def _rating(case: PassageCase, relevance: list[float]) -> float:
    if isinstance(case, Search):
        return max(relevance)
    if case.action == BACKTRACK:
        return min(1 - max(relevance), 0.5)
    said = set(terms(case.text))
    known = set(terms(case.question)).union(*(terms(" ".join(passage)) for passage in (*case.seen, *case.passages)))
    kept = max(
        min(2 * weight, 1) * _share_kept(set(terms(sentence)), said)
        for passage, weight in zip(case.passages, relevance, strict=True)
        for sentence in re.split(r"(?<=[.!?\u0964\u061f])\s+|(?<=[\u3002\uff01\uff1f])", passage.text)
    )
    return kept * len(said & known) / len(said)


def _share_kept(sentence: set[str], said: set[str]) -> float:
    return min(len(sentence & said) / min(len(sentence), _TERMS_OF_A_FACT), 1) if sentence else 0.0


class LexicalJudge(LocalJudge):
    """Needs no model. Half of a passage's relevance is the share of the question's terms that it holds.

    The other half is whether the question leads to it: names its title, or leads to an earlier passage that does.
    A passage without a title has the share alone. The agent's own words play no part, or any query would be good.
    """

    def relevance(self, cases: Sequence[PassageCase]) -> list[list[float]]:
        return [self._relevance(case) for case in cases]

    def _relevance(self, case: PassageCase) -> list[float]:
        asked = set(terms(case.question))
        leads, unreached = [asked], list(case.seen)
        while reached := [passage for passage in unreached if _is_named(passage, leads)]:
            leads += [set(terms(passage.text)) for passage in reached]
            unreached = [passage for passage in unreached if passage not in reached]
        relevance = []
        for passage in case.passages:
            share = len(asked.intersection(terms(" ".join(passage)))) / max(len(asked), 1)
            relevance.append((share + _is_named(passage, leads)) / 2 if passage.title else share)
        return relevance


def _is_named(passage: Passage, texts: Sequence[set[str]]) -> bool:
    name = set(terms(passage.title.partition(" (")[0]))  # Wikipedia's "Name (film)"
    return bool(name) and any(name <= text for text in texts)
