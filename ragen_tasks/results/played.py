"""The episodes of one task in one run, wherever they were read from."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from ragen_tasks.episode import Bounds, Instance, StopReason, Transcript
from ragen_tasks.metrics import instance_scores
from ragen_tasks.results.marks import count_signs, marks
from ragen_tasks.results.stats import Estimate, standard_error, success_interval


@dataclass
class Played:
    """`instances` and `bounds` are by instance id, and empty where they are not known."""

    task: str
    kind: str | None
    transcripts: list[Transcript]
    instances: dict[str, Instance] = field(default_factory=dict)
    bounds: dict[str, Bounds] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # how the run departs from the task's protocol
    #: An entry could hide its losses as server failures. So there they count as losses, and elsewhere not at all.
    failures_lose: bool = False

    @cached_property
    def groups(self) -> dict[str, list[Transcript]]:
        groups = defaultdict(list)
        for transcript in self.transcripts:
            groups[transcript.instance].append(transcript)
        return dict(groups)

    @cached_property
    def by_metric(self) -> dict[str, dict[str, float]]:
        """Each metric's value for each instance that has it."""
        values: dict[str, dict[str, float]] = defaultdict(dict)
        for instance, rollouts in self.groups.items():
            scores = self._scores(rollouts)
            if "success_rate" in scores and (bounds := self.bounds.get(instance)):
                scores |= {f"success_{name}": bound for name, bound in bounds._asdict().items() if bound is not None}
            for name, score in scores.items():
                values[name][instance] = score
        return dict(values)

    @property
    def rates(self) -> dict[str, float]:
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
        episodes = sum(len(self.groups[instance]) for instance in scored)
        return success_interval([self.rates[instance] for instance in scored], episodes) if scored else None

    def mean(self, metric: str, instances: list[str] | None = None) -> float | None:
        known = self.by_metric.get(metric, {})
        values = [known[instance] for instance in instances or self.groups if instance in known]
        return fmean(values) if values else None

    def marks(self, temperature: float, max_tokens: int) -> dict[str, str]:
        """Those that the replies earn under these settings."""
        signs = sum((count_signs(rollouts, max_tokens) for rollouts in self.groups.values()), Counter[str]())
        return marks(signs, temperature, max_tokens)

    def _scores(self, rollouts: list[Transcript]) -> dict[str, float]:
        failed = [rollout.stop_reason is StopReason.FAILED for rollout in rollouts]
        if not (self.failures_lose and any(failed)):
            return instance_scores(rollouts)
        lost = {"stop_reason": StopReason.TURN_LIMIT, "success": False}
        counted = [one.model_copy(update=lost) if fails else one for one, fails in zip(rollouts, failed, strict=True)]
        return instance_scores(counted) | {"failure_rate": fmean(failed)}
