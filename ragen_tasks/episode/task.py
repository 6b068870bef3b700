"""A set of instances, and what their episodes share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ragen_tasks.episode.environment import Environment, Opening, Tool
from ragen_tasks.episode.episode import Episode, TaskSlots
from ragen_tasks.episode.formats import FORMATS, Format
from ragen_tasks.episode.memory import MEMORIES, Memory
from ragen_tasks.episode.settings import EpisodeSettings
from ragen_tasks.episode.transcript import Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.utils.threads import Slots, gather, run_blocking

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


S = TypeVar("S", bound=EpisodeSettings)


class Task(ABC, Generic[S]):
    """Makes the episodes of its instances. It holds whatever they share, such as a retriever."""

    #: `rollout` keeps at most this many episodes going, where the task sets a limit.
    max_open_episodes: int | None = None
    #: And it lets at most this many of them call their environments at once.
    max_running_calls: int | None = None
    #: Whether its environments are known to draw from the global generator of `random` or NumPy.
    uses_global_randomness: bool = False

    def __init__(self, spec: S) -> None:
        self.spec = spec

    @abstractmethod
    def instances(self, split: Split) -> list[Instance]:
        """The task's own instances."""

    def read_instances(self, path: Path) -> list[Instance]:
        """Instances from a user's file, in place of the task's own."""
        raise InputError(f"This task plays only its own instances, so it cannot read {path}.")

    @abstractmethod
    def new_environment(self, instance: Instance, rollout: int) -> Environment:
        """The environment of one episode. Whatever is slow or can fail waits for its `reset`."""

    def new_memory(self, opening: Opening) -> Memory:
        """The memory of one episode."""
        return MEMORIES[self.spec.memory](self.spec, opening)

    def new_format(self, tools: Sequence[Tool]) -> Format:
        """The format of one episode."""
        return FORMATS[self.spec.format](tools)

    def episode(self, instance: Instance, rollout: int = 0) -> Episode:
        """An episode for `rollout` to start and play. Rollouts of one instance differ in their randomness."""
        spec = self.spec
        transcript = Transcript(
            task=spec.task,
            kind=spec.kind,
            instance=instance["id"],
            rollout=rollout,
            grade=self.grade(instance),
            prompt="",
        )
        environment = self.new_environment(instance, rollout)
        return Episode(spec, transcript, environment, self.new_memory, self.new_format, self._slots)

    def start(self, instance: Instance, rollout: int = 0) -> Episode:
        """An episode that is ready for its first reply, for a loop that blocks."""
        episode = self.episode(instance, rollout)

        async def reset() -> None:
            async with self._slots.running_calls:
                await episode.reset()

        try:
            run_blocking(reset())
        except BaseException:
            episode.close()
            raise
        return episode

    def step(self, episodes: Sequence[Episode], replies: Sequence[str | None]) -> None:
        """Advance episodes by one turn, at once, so that their searches are one batch."""
        turns = list(zip(episodes, replies, strict=True))
        run_blocking(gather(episode.take_turn(reply) for episode, reply in turns))

    @cached_property
    def _slots(self) -> TaskSlots:
        return TaskSlots(Slots(self.max_open_episodes), Slots(self.max_running_calls))

    def grade(self, instance: Instance) -> str | None:
        """The instance's difficulty, in a graded set."""
        return None

    def teacher(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> Iterator[str]:
        """The replies of a scripted player who knows the solution. Each is asked for once the last has been played.

        Args:
            episode: The one that it plays.
            instance: That episode's.
            rng: For its choices.
            mistakes: The probability, at each opportunity, that it plays badly.
        """
        raise InputError(f"{self.spec.task} has no teacher.")

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        """The floors and ceilings that results carry. Every evaluation asks for them, so they must be cheap."""
        return [Bounds()] * len(instances)

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        """What `ragen-tasks baselines` shows."""
        return []

    def resources(self) -> dict[str, Any]:
        """Plain JSON on what the scores depend on beside the settings, such as a corpus. Results record it."""
        return {}

    @contextmanager
    def sharing(self) -> Iterator[dict[str, Any]]:
        """Serve what is costly to open to other processes of this machine. Yields the keys of `env` that they need."""
        yield {}
