"""What a judge is asked. Cases are hashable, so equal ones are rated once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ragen_tasks.retrieval import Passage


class StackEntry(NamedTuple):
    """One entry of the agent's stack."""

    action: str  # as it stands in the context
    passages: tuple[Passage, ...]


@dataclass(frozen=True)
class SearchCase:
    """How relevant is what this search brought?"""

    question: str
    context: tuple[StackEntry, ...]
    seen: tuple[Passage, ...]  # all that earlier searches brought, popped or not
    query: str
    passages: tuple[Passage, ...]  # those that are new


@dataclass(frozen=True)
class PopCase:
    """Was this backtrack or summary reasonable and useful?"""

    question: str
    context: tuple[StackEntry, ...]  # what survives it
    seen: tuple[Passage, ...]  # all that searches brought before the popped ones
    popped: tuple[StackEntry, ...]
    action: str  # "backtrack" or "summary"
    text: str

    @property
    def passages(self) -> tuple[Passage, ...]:
        return tuple(dict.fromkeys(passage for entry in self.popped for passage in entry.passages))


class Step(NamedTuple):
    """One entry of the stack in a task without search."""

    action: str  # as it stands in the context
    observation: str
    calls: tuple[str, ...]  # the arguments of those that had an effect
    wasted_calls: int  # the others


@dataclass(frozen=True)
class StepsPop:
    """Was this backtrack or summary reasonable and useful, in a task without search?"""

    prompt: str
    context: tuple[Step, ...]  # what survives it
    popped: tuple[Step, ...]
    action: str
    text: str


@dataclass(frozen=True)
class PaperSearch:
    """What AgenticRAG-R1's judge sees of a search: its equation 5."""

    question: str
    query: str
    passages: tuple[Passage, ...]  # all that were shown, new or not


@dataclass(frozen=True)
class PaperPop:
    """What AgenticRAG-R1's judge sees of a backtrack or summary: its equation 6."""

    question: str
    reasoning: tuple[str, ...]  # the agent's replies so far, with this one
    before: tuple[str, ...]  # the stack
    action: str
    text: str
    after: tuple[str, ...]


PassageCase = SearchCase | PopCase
PaperCase = PaperSearch | PaperPop
Case = PassageCase | StepsPop | PaperCase


class RewardError(RuntimeError):
    """An action could not be rated, which is not the policy's fault."""


class Judge(Protocol):
    def rate(self, cases: Sequence[Case]) -> Sequence[float | RewardError]:
        """For each case a number from 0 to 1, or the reason why there is none."""
