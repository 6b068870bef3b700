"""What a driver needs to know of a task and its episodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ragen_tasks.episode.replies import parse_reply
from ragen_tasks.episode.text import valid_unicode
from ragen_tasks.episode.transcript import Message, StopReason, Transcript
from ragen_tasks.errors import InputError

Instance = dict[str, Any]  # plain JSON, with a string under "id"
Split = Literal["train", "validation"]


class Bounds(NamedTuple):
    """The chance of success on one instance for a player without skill and for the best one. None where unknown."""

    floor: float | None = None
    ceiling: float | None = None


class Baseline(NamedTuple):
    """How a scripted player does on a set of instances."""

    name: str
    scores: dict[str, float]  # by metric name: `success_rate`, and whatever else applies
    method: str  # "exact", or how it was estimated


class Episode(ABC):
    """One play of one instance. It does no model I/O: a driver shows `messages()` and brings back the reply."""

    #: The tags that hold an action. A reply is cut where the first of them closes.
    tags: tuple[str, ...]

    def __init__(self, transcript: Transcript, max_turns: int) -> None:
        self.transcript = transcript
        self.max_turns = max_turns

    @property
    def done(self) -> bool:
        return self.transcript.stop_reason is not None

    def messages(self) -> list[Message]:
        """What the model sees now."""
        return self.transcript.context()

    def step(self, reply: str | None) -> None:
        """Play one turn. An empty, null or malformed reply only uses the turn up."""
        if self.done:
            raise RuntimeError("This episode is over; check `done` before `step`.")
        reason = self._play(valid_unicode(reply or ""))
        if reason is None and len(self.transcript.turns) >= self.max_turns:
            reason = StopReason.TURN_LIMIT
        if reason is not None:
            self.stop(reason)

    def stop(self, reason: StopReason) -> None:
        """End the episode. Drivers call this when the context no longer fits."""
        self.transcript.stop_reason = reason
        self.close()

    def close(self) -> None:  # noqa: B027 (most episodes hold nothing)
        """Free what the episode holds. Stopping does it; a driver calls it for an episode that it abandons."""

    def fail(self, cause: str) -> None:
        """End the episode through no fault of the model's. Drivers leave it out of the scores, and count it."""
        self.transcript.failure = cause
        self.stop(StopReason.FAILED)

    def is_complete(self, reply: str) -> bool:
        """Whether `reply` holds a whole action, so that sampling can stop."""
        return parse_reply(reply, self.tags).block is not None

    def counts(self) -> dict[str, float]:
        """How often things happened in this episode, for logs."""
        turns = self.transcript.turns
        return {
            "turns": len(turns),
            "malformed_replies": sum(not turn.well_formed for turn in turns),
            "pops": sum(turn.popped > 0 for turn in turns),
            "context_overflows": int(self.transcript.stop_reason is StopReason.CONTEXT_OVERFLOW),
        }

    @abstractmethod
    def _play(self, reply: str) -> StopReason | None:
        """Append one turn to the transcript, and say if it ends the episode."""


E = TypeVar("E", bound=Episode)


class Task(ABC, Generic[E]):
    """A set of instances, and whatever their episodes share, such as a retriever."""

    #: Whether `step` gains from getting many episodes at once. Such a task limits its own waiting.
    steps_together = False
    #: Drivers keep at most this many episodes going, where the task sets a limit.
    max_open_episodes: int | None = None

    @abstractmethod
    def instances(self, split: Split) -> list[Instance]:
        """The task's own instances."""

    def read_instances(self, path: Path) -> list[Instance]:
        """Instances from a user's file, in place of the task's own."""
        raise InputError(f"This task plays only its own instances, so it cannot read {path}.")

    @abstractmethod
    def start(self, instance: Instance, rollout: int) -> E:
        """A new episode."""

    def step(self, episodes: Sequence[E], replies: Sequence[str | None]) -> None:
        """Advance episodes by one turn, together, so that a task can batch the work that they cause."""
        for episode, reply in zip(episodes, replies, strict=True):
            episode.step(reply)

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        """The floors and ceilings that results carry. Every evaluation asks for them, so they must be cheap."""
        return [Bounds()] * len(instances)

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        """What `ragen-tasks baselines` shows."""
        return []

    def resources(self) -> dict[str, Any]:
        """Plain JSON on what the scores depend on beside the settings, such as a corpus. Results record it."""
        return {}
