"""A set of instances, and what their episodes share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.data.instances import contents
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.environment import Environment, Opening
from ragen_tasks.episode.episode import Episode, SharedParts
from ragen_tasks.episode.examples import as_examples
from ragen_tasks.episode.formats import Format
from ragen_tasks.episode.instances import instance_hash
from ragen_tasks.episode.memory import Memory
from ragen_tasks.episode.outcome import FunctionOutcome, Outcome
from ragen_tasks.episode.parts import format_class, memory_class
from ragen_tasks.episode.policy import Script
from ragen_tasks.episode.rollout import rollout as play
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.tools.toolbox import load_tools
from ragen_tasks.episode.transcript import Message, ToolSchema, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.settings.spec import TaskSpec
from ragen_tasks.user_code.blame import BugWatch
from ragen_tasks.user_code.loading import load_function
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.user_code.shared_state import must_run_alone
from ragen_tasks.utils.threads import Slots, run_blocking

Instance = dict[str, Any]  # plain JSON, with a string under "id"
Split = Literal["train", "validation"]
Encode = Callable[[Sequence[Message], Sequence[ToolSchema]], Prompt]


class Bounds(NamedTuple):
    """The chance of success on one instance for a player without skill and for the best one. None where unknown."""

    floor: float | None = None
    ceiling: float | None = None


class Baseline(NamedTuple):
    """How a scripted player does on a set of instances."""

    name: str
    scores: dict[str, float]  # by metric name: `success_rate`, and whatever else applies
    method: str  # "exact", or how it was estimated


S = TypeVar("S", bound=TaskSpec)

_TRIES_PER_EXAMPLE = 20
#: Past so many episodes in `examples`, `num_fewshot` must say how many are meant.
_MANY_EXAMPLES = 8
#: The defaults of `max_open_envs` under an agent, and with tools. Each episode may have threads, sockets and files.
_OPEN_AGENTS, _OPEN_TOOLS = 128, 256


class Task(ABC, Generic[S]):
    """Makes the episodes of its instances. It holds whatever they share, such as a retriever."""

    #: The default of `max_open_envs`, where this kind of task needs a limit.
    max_open_episodes: int | None = None
    #: And it lets at most this many of them call their environments at once.
    max_running_calls: int | None = None
    #: Whether its environments are known to draw from the global generator of `random` or NumPy.
    uses_global_randomness: bool = False
    #: The model's `Policy.encode`, for bounds and baselines that depend on the token limits.
    encode: Encode | None = None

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
        rule = memory_class(self.spec)
        return rule(self.spec, opening, **rule.arguments(self.spec))

    def new_format(self, tools: Sequence[Tool]) -> Format:
        """The format of one episode."""
        return format_class(self.spec)(tools)

    def new_outcome(self) -> Outcome | None:
        """What scores each episode at its end. None where the environment's rewards do."""
        reference = self.spec.outcome_function
        return FunctionOutcome(reference, self.spec) if reference else None

    def episode(self, instance: Instance, rollout: int = 0) -> Episode:
        """An episode for `rollout` to start and play. Rollouts of one instance differ in their randomness."""
        episode = self._episode(instance, rollout, self._parts)
        episode.transcript.examples = self.examples
        return episode

    def _episode(self, instance: Instance, rollout: int, parts: SharedParts) -> Episode:
        spec, system = self.spec, self.spec.system
        if system is None and isinstance(instance.get("system"), str):
            system = without_markers(instance["system"], keep=["think", "tool_call", "tool_response"])
        transcript = Transcript(
            task=spec.task,
            kind=spec.kind,
            instance=instance["id"],
            instance_hash=instance_hash(instance, vars(spec)),
            rollout=rollout,
            grade=self.grade(instance),
            system=system or None,
            prefill=spec.prefill or None,
            prompt="",
        )
        return Episode(spec, instance, transcript, self.new_environment(instance, rollout), parts)

    def start(self, instance: Instance, rollout: int = 0) -> Episode:
        """An episode that is ready for its first reply, for a loop that blocks."""
        episode = self.episode(instance, rollout)
        try:
            run_blocking(episode.reset())
        except BaseException:
            episode.close()
            raise
        return episode

    @cached_property
    def open_episodes(self) -> int | None:
        """How many episodes are played at once at most, if there is a limit."""
        spec = self.spec
        if spec.agent and must_run_alone(load_function(spec.agent, "agent", "session"), only_if_it_changes_state=True):
            return 1
        limits = (self.max_open_episodes, spec.agent and _OPEN_AGENTS, spec.tools and _OPEN_TOOLS)
        return spec.max_open_envs or min((limit for limit in limits if limit), default=None)

    def prepare(self, cache: MutableMapping[str, str] | None) -> None:
        """Before an evaluation's first call, raise if a service cannot work. `cache` outlasts the run."""

    def check_for_bugs(self) -> None:
        """After a run's last episode, raise `InputError` if some of the task's code has never worked."""
        self._parts.bugs.check(is_the_end=True)

    @cached_property
    def examples(self) -> list[Message]:
        """The first `num_fewshot` successful episodes of `examples`, or of the teacher. None is of a test instance."""
        wanted, source = self.spec.num_fewshot, self.spec.examples
        if source:
            from ragen_tasks.recorded import successful_episodes  # it replays entries, so it needs this module

            won = successful_episodes(source, self).transcripts[: wanted or None]
        elif wanted:
            try:
                won = list(islice(self._lessons(), wanted))
            except InputError as error:
                raise InputError(f"num_fewshot needs a teacher and training instances. {error}") from None
        else:
            return []
        self.check_examples(won)
        if not wanted <= len(won) <= (wanted or _MANY_EXAMPLES):
            raise InputError(f"{source or 'The teacher'} has {len(won)} episodes to show. Set num_fewshot to fewer.")
        return as_examples(won)

    def check_examples(self, examples: Sequence[Transcript]) -> None:
        """Raise `InputError` if these give the test's answers away, though they are of other instances."""

    def _lessons(self) -> Iterator[Transcript]:
        instances, tested = self.instances("train"), set[str]()
        with suppress(InputError):  # a task for training alone has none
            tested = {text for instance in self.instances("validation") for text in contents(instance)}
        untested = (instance for instance in instances if tested.isdisjoint(contents(instance)))
        for instance in islice(untested, self.spec.num_fewshot * _TRIES_PER_EXAMPLE):
            episode = self._episode(instance, 0, self._parts._replace(outcome=None))
            if run_blocking(play(episode, Script(self._lesson(episode, instance)))).success:
                yield episode.transcript

    def _lesson(self, episode: Episode, instance: Instance) -> Iterator[str]:
        yield from self.teacher(episode, instance, Random(instance["id"]), 0)  # which needs the episode started

    @cached_property
    def _parts(self) -> SharedParts:
        agent = self.spec.agent
        return SharedParts(
            new_memory=self.new_memory,
            new_format=self.new_format,
            open_episodes=Slots(self.open_episodes),
            runner=Runner("the environment", self.spec.step_timeout, self.max_running_calls),
            bugs=BugWatch(self.spec.task),
            tools=[load_tools(entry, self.spec) for entry in self.spec.tools],
            outcome=self.new_outcome(),
            agent=load_function(agent, "agent", "session") if agent else None,
        )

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
