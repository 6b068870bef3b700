"""Judges that need no server. They rate passages, and a pop by the passages that it removes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ragen_tasks.episode.memory import BACKTRACK
from ragen_tasks.retrieval import Passage
from verl_ext.rewards.cases import Case, PassageCase, Search, StepsPop
from verl_ext.rewards.steps import rate_steps
from verl_ext.rewards.words import rouge_l, terms


class LocalJudge(ABC):
    """A search is as good as its best passage, and a backtrack as good as its best passage is bad.

    A summary is as good as the sentence that it keeps: ROUGE-L with that sentence, times its passage's relevance.
    """

    @abstractmethod
    def relevance(self, cases: Sequence[PassageCase]) -> list[list[float]]:
        """A number from 0 to 1 for each passage of each case."""

    def rate(self, cases: Sequence[Case]) -> list[float]:
        with_passages = [case for case in cases if not isinstance(case, StepsPop)]
        relevance = dict(zip(with_passages, self.relevance(with_passages) if with_passages else [], strict=True))
        return [rate_steps(case) if isinstance(case, StepsPop) else _rating(case, relevance[case]) for case in cases]


def _rating(case: PassageCase, relevance: list[float]) -> float:
    if isinstance(case, Search):
        return max(relevance)
    if case.action == BACKTRACK:
        return 1 - max(relevance)
    return max(
        weight * rouge_l(terms(case.text), terms(sentence))
        for passage, weight in zip(case.passages, relevance, strict=True)
        for sentence in re.split(r"(?<=[.!?\u0964\u061f])\s+|(?<=[\u3002\uff01\uff1f])", passage.text)
    )


class LexicalJudge(LocalJudge):
    """Needs no model. Half of a passage's relevance is the share of the question's terms that it holds.

    The other half is whether the question leads to it: names its title, or leads to an earlier passage that does.
    The agent's own words play no part, or any query would be a good one.
    """

    def relevance(self, cases: Sequence[PassageCase]) -> list[list[float]]:
        return [self._relevance(case) for case in cases]

    def _relevance(self, case: PassageCase) -> list[float]:
        asked = set(terms(case.question))
        leads, unreached = [asked], list(case.seen)
        while reached := [passage for passage in unreached if _is_named(passage, leads)]:
            leads += [set(terms(passage.text)) for passage in reached]
            unreached = [passage for passage in unreached if passage not in reached]
        return [
            (len(asked.intersection(terms(f"{p.title} {p.text}"))) / max(len(asked), 1) + _is_named(p, leads)) / 2
            for p in case.passages
        ]


def _is_named(passage: Passage, texts: Sequence[set[str]]) -> bool:
    name = set(terms(passage.title.partition(" (")[0]))  # Wikipedia's "Name (film)"
    return bool(name) and any(name <= text for text in texts)
