"""The episodes of one task in one run, wherever they were read from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel

from ragen_tasks.episode import Bounds, Instance, StopReason, ToolCall, Transcript, Turn
from ragen_tasks.metrics import instance_scores
from ragen_tasks.results import marks
from ragen_tasks.results.outcomes import FAILED, outcome, spec_class_of
from ragen_tasks.results.spool import Span, Spool
from ragen_tasks.results.stats import Estimate, standard_error, success_interval
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.seeds import short_hash


class Credit(BaseModel):
    """What training made of an episode. A line of a training run's transcripts holds it as `training`."""

    kept: bool
    advantages: list[float] = []  # for each turn, the mean over its reply's tokens
    reason: str | None = None  # why it was not kept


class EpisodeSummary(NamedTuple):
    """What stays in memory of an episode."""

    instance: str
    rollout: int
    outcome: str
    turns: int
    score: float
    prompt_hash: str | None  # None if it failed before it had a prompt
    credit: Credit | None
    span: Span | None


class Played:
    """Takes episodes one at a time and in any order, and holds none of their text in memory.

    Args:
        task: Its name.
        settings: Those of the task's keys that are known.
        spool: Where the transcripts go. Without one, only scores are kept.
        failures_lose: Whether an infrastructure error counts as a loss, as in an entry, which could hide losses so.
    """

    def __init__(
        self, task: str, settings: Mapping[str, Any], spool: Spool | None, failures_lose: bool = False
    ) -> None:
        self.task, self.settings, self.failures_lose = task, settings, failures_lose
        self.notes: list[str] = []  # what a reader should know beside the score
        # All by instance id. The first three are empty where they are not known.
        self.instances: dict[str, Instance] = {}
        self.bounds: dict[str, Bounds] = {}
        self.grades: dict[str, str] = {}
        self.groups: dict[str, list[EpisodeSummary]] = {}
        # The keys of the episodes' `metrics`, and of their turns' `process_rewards`.
        self.metric_names: set[str] = set()
        self.process_reward_names: set[str] = set()

        self._spool, self._kind = spool, settings.get("kind")
        self._unscored: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._instance_scores: dict[str, dict[str, float]] = {}
        self._instance_hashes: dict[str, str] = {}
        self._signs: Counter[str] = Counter()

    def add(self, transcript: Transcript, credit: Credit | None = None) -> None:
        """Take an episode. An instance is scored as soon as it has all its rollouts."""
        self._kind = self._kind or transcript.kind
        instance = transcript.instance
        summary = EpisodeSummary(
            instance=instance,
            rollout=transcript.rollout,
            outcome=outcome(transcript, self.spec_class),
            turns=len(transcript.turns),
            score=transcript.score,
            prompt_hash=short_hash(transcript.prompt) if transcript.prompt else None,
            credit=credit,
            span=self._spool.put(transcript) if self._spool else None,
        )
        self.groups.setdefault(instance, []).append(summary)
        self.metric_names.update(transcript.metrics)
        self.process_reward_names.update(name for turn in transcript.turns for name in turn.process_rewards)
        if transcript.instance_hash:
            self._instance_hashes[instance] = transcript.instance_hash
        if transcript.grade:
            self.grades[instance] = transcript.grade
        if "max_tokens" in self.settings:
            self._signs.update(marks.episode_signs(transcript, self.settings["max_tokens"]))
        self._unscored[instance].append((transcript.rollout, _skeleton(transcript)))
        if len(self._unscored[instance]) == self.settings.get("rollouts"):
            self._score(instance)

    def finish(self, order: Iterable[str] | None = None) -> None:
        """Call this after the last episode. `order` is that of the instances, by default as they came."""
        for instance in list(self._unscored):
            self._score(instance)
        self.groups = {key: sorted(self.groups[key], key=lambda one: one.rollout) for key in order or self.groups}

    @property
    def spec_class(self) -> type[TaskSpec]:
        """The class that has the words for these episodes."""
        return spec_class_of(self._kind or "game")

    @cached_property
    def episodes(self) -> list[EpisodeSummary]:
        """By instance, then by rollout."""
        return [episode for group in self.groups.values() for episode in group]

    def read(self) -> Iterator[tuple[EpisodeSummary, Transcript]]:
        """Each episode with its transcript, from the spool."""
        for episode in self.episodes:
            assert self._spool and episode.span
            yield episode, self._spool.get(episode.span)

    @property
    def transcripts(self) -> list[Transcript]:
        """All at once, for a run that fits in memory."""
        return [transcript for _, transcript in self.read()]

    def scored(self, instance: str) -> list[EpisodeSummary]:
        """Those of an instance's episodes that count in its success rate."""
        return [one for one in self.groups[instance] if self.failures_lose or one.outcome != FAILED]

    @cached_property
    def by_metric(self) -> dict[str, dict[str, float]]:
        """Each metric's value for each instance that has it."""
        values: dict[str, dict[str, float]] = defaultdict(dict)
        for instance in self.groups:
            scores = dict(self._instance_scores[instance])
            if "success_rate" in scores and (bounds := self.bounds.get(instance)):
                scores |= {f"success_{name}": bound for name, bound in bounds._asdict().items() if bound is not None}
            for name, score in scores.items():
                values[name][instance] = score
        return dict(values)

    @property
    def rates(self) -> dict[str, float]:
        """The success rate of each instance that has a score."""
        return self.by_metric.get("success_rate", {})

    def scores(self) -> dict[str, float]:
        """The task's scores and their standard errors, named and computed as by lm-eval."""
        scores: dict[str, float] = {}
        for name, by_instance in self.by_metric.items():
            values = list(by_instance.values())
            scores |= {name: fmean(values), f"{name}_stderr": standard_error(values)}
        return scores

    def success(self, instances: list[str] | None = None) -> Estimate | None:
        """Over some of the instances, or all. None if no episode has a score."""
        scored = [instance for instance in instances or self.groups if instance in self.rates]
        episodes = sum(len(self.scored(instance)) for instance in scored)
        return success_interval([self.rates[instance] for instance in scored], episodes) if scored else None

    def mean(self, metric: str, instances: list[str] | None = None) -> float | None:
        """Over some of the instances, or all. None if none of them has the metric."""
        known = self.by_metric.get(metric, {})
        values = [known[instance] for instance in instances or self.groups if instance in known]
        return fmean(values) if values else None

    def outcome_shares(self) -> dict[str, float]:
        """Each outcome's share of the scored episodes. Instances weigh the same, so "Solved" has the success rate."""
        outcomes = [[one.outcome for one in self.scored(instance)] for instance in self.rates]
        words = dict.fromkeys(word for own in outcomes for word in own)
        return {word: fmean(own.count(word) / len(own) for own in outcomes) for word in words}

    def shared_with(self, other: "Played") -> list[str]:
        """The ids under which both played the same instance. Without a hash, the task's name and the prompts tell."""

        def is_same(instance: str) -> bool:
            hashes = {played._instance_hashes.get(instance) for played in (self, other)}
            if None in hashes:
                return self.task == other.task and not self._has_other_prompt(other, instance)
            return len(hashes) == 1

        return [instance for instance in self.groups if instance in other.groups and is_same(instance)]

    def shared_rates(self, other: "Played") -> dict[str, float]:
        """`rates`, of the instances that both played."""
        return {instance: self.rates[instance] for instance in self.shared_with(other) if instance in self.rates}

    def other_prompts(self, other: "Played") -> int:
        """How many of the instances that both played had different prompts."""
        return sum(self._has_other_prompt(other, instance) for instance in self.shared_with(other))

    def _has_other_prompt(self, other: "Played", instance: str) -> bool:
        theirs = {one.rollout: one.prompt_hash for one in other.groups[instance] if one.prompt_hash}
        own = (one for one in self.groups[instance] if one.prompt_hash and one.rollout in theirs)
        return any(one.prompt_hash != theirs[one.rollout] for one in own)

    def marks(self, temperature: float) -> dict[str, str]:
        """Those that the replies earn, if they were sampled at this temperature."""
        return marks.marks(self._signs, temperature, self.settings["max_tokens"])

    def _score(self, instance: str) -> None:
        rollouts = [Transcript.model_validate_json(text) for _, text in sorted(self._unscored.pop(instance))]
        self._signs.update(marks.group_signs(rollouts))
        failed = [rollout for rollout in rollouts if rollout.stop_reason is StopReason.FAILED]
        if self.failures_lose:
            for rollout in failed:
                rollout.stop_reason, rollout.success = StopReason.TURN_LIMIT, False
        scores = self._instance_scores[instance] = instance_scores(rollouts)
        if self.failures_lose:
            scores["failure_rate"] = len(failed) / len(rollouts)


_TURN_FIGURES = (
    *("well_formed", "memory_action", "reward", "penalty", "invalid_actions"),
    *("prompt_tokens", "reply_tokens", "cut", "entropy"),
)


def _skeleton(transcript: Transcript) -> str:
    """The JSON of a transcript that scores as this one does, with hashes for its replies and actions."""
    turns = [
        Turn(
            reply=short_hash(turn.reply) if turn.reply.strip() else "",
            kept="",
            actions=list(map(short_hash, turn.actions)),
            calls=list(map(_hashed_call, turn.calls)),
            **{name: getattr(turn, name) for name in _TURN_FIGURES},
        )
        for turn in transcript.turns
    ]
    kept = {"task", "instance", "rollout", "grade", "prompt", "turns", "stop_reason", "success", "metrics"}
    kept.add("uncached_input_tokens")
    skeleton = transcript.model_copy(update={"prompt": "", "turns": turns})
    return skeleton.model_dump_json(include=kept, exclude_defaults=True)


def _hashed_call(call: ToolCall) -> ToolCall:
    data = {"result": "", "error": call.error} if "result" in call.data else {}
    return ToolCall(name=call.name, arguments={"hash": short_hash(call.text)}, data=data, refused=call.refused)
