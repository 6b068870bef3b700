"""Judges that need no server. They rate passages, and a pop by the passages or the steps that it removes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from ragen_tasks.episode.memory import BACKTRACK
from ragen_tasks.retrieval import Passage
from verl_ext.algorithms.rewards.cases import Case, PassageCase, SearchCase, Step, StepsPop
from verl_ext.algorithms.rewards.words import stems, terms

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
    if isinstance(case, SearchCase):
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


def rate_steps(pop: StepsPop) -> float:
    """A backtrack earns the share of the erased calls that had no effect. A summary earns precision times recall.

    Precision is the share of its terms that stand in the prompt or the stack. Recall is the share of the effective
    steps that it says something of: an action, or a word that the step brought into view.
    """
    if pop.action == BACKTRACK:
        wasted = sum(step.wasted_calls for step in pop.popped)
        return wasted / (wasted + sum(len(step.calls) for step in pop.popped))

    stack = [*pop.context, *pop.popped]
    # Moves such as "Up" are stop words, so they are looked for among all stems.
    moves = _stems_of(call for step in stack for call in step.calls)
    said = set(terms(pop.text)) | (set(stems(pop.text)) & moves)
    effective = [step for step in pop.popped if step.calls]
    if not (said and effective):
        return 0.0
    known = set(stems(pop.prompt))
    seen = known | moves | _stems_of(step.observation for step in stack)
    precision = len(said & seen) / len(said)
    recall = sum(bool(said & _news(step, known)) for step in effective) / len(effective)
    return precision * recall


def _news(step: Step, known: set[str]) -> set[str]:
    """The stems that tell this step from any other."""
    moves = _stems_of(step.calls)
    feedback, _, state = step.observation.partition("\n\n")
    shown = {stem for stem in terms(state or feedback) if not stem.isdigit()}  # every state counts the turns
    return (moves - known or moves) | (shown - known)


def _stems_of(texts: Iterable[str]) -> set[str]:
    return {stem for text in texts for stem in stems(text)}
