"""What a judge is asked. Cases are hashable, so equal ones are rated once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ragen_tasks.envs.qa.stack import Action
from ragen_tasks.retrieval import Passage


class Entry(NamedTuple):
    """One entry of the agent's stack."""

    action: str  # as it stands in the context
    passages: tuple[Passage, ...]


@dataclass(frozen=True)
class Search:
    """How relevant is what this search brought?"""

    question: str
    context: tuple[Entry, ...]
    seen: tuple[Passage, ...]  # all that earlier searches brought, popped or not
    query: str
    passages: tuple[Passage, ...]  # those that are new


@dataclass(frozen=True)
class Pop:
    """Was this backtrack or summary reasonable and useful?"""

    question: str
    context: tuple[Entry, ...]  # what survives it
    seen: tuple[Passage, ...]  # all that searches brought before the popped ones
    popped: tuple[Entry, ...]
    action: Action
    text: str

    @property
    def passages(self) -> tuple[Passage, ...]:
        return tuple(dict.fromkeys(passage for entry in self.popped for passage in entry.passages))


Case = Search | Pop


class RewardError(RuntimeError):
    """An action could not be rated, which is not the policy's fault."""


class Judge(Protocol):
    def rate(self, cases: Sequence[Case]) -> Sequence[float | RewardError]:
        """For each case a number from 0 to 1, or the reason why there is none."""
