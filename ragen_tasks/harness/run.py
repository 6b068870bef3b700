"""One task in one evaluation: its settings, what the results will record, and its requests."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lm_eval.api.instance import Instance

from ragen_tasks.episode import Bounds, Episode, Task, Transcript
from ragen_tasks.episode.prompt import joined
from ragen_tasks.metrics import instance_scores, macro_terms
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.secrets import with_public_urls

REQUEST_TYPE = "play_episodes"


@dataclass(eq=False)
class Run:
    """What the episodes of one task share."""

    spec: TaskSpec
    task: Task
    gen_kwargs: dict[str, Any]
    system: str | None
    seed: int | None
    record: dict[str, Any]  # goes into the results file
    is_scored: bool = True  # it is not under --predict_only
    bounds: dict[str, dict[str, float]] = field(default_factory=dict)  # by instance id
    of_the_task: dict[str, float] = field(default_factory=dict)  # figures that no single instance has
    left_out: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.record |= with_public_urls(self.record)  # in place, since the task's config holds this object

    def depart(self, setting: str, protocol: Any, used: Any) -> None:
        """Record it if the run differs from what the task's YAML asks for."""
        protocol = self.record["departures"].pop(setting, {"protocol": protocol})["protocol"]
        if used != protocol:
            self.record["departures"][setting] = with_public_urls({"protocol": protocol, "used": used})

    def find_bounds(self, instances: Sequence[dict[str, Any]]) -> None:
        """A bound that some instances lack is left out, since its mean would be that of the easy ones."""
        bounds = self.task.bounds(instances)
        known = [name for name in Bounds._fields if all(getattr(pair, name) is not None for pair in bounds)]
        self.bounds = {
            instance["id"]: {f"success_{name}": getattr(pair, name) for name in known}
            for instance, pair in zip(instances, bounds, strict=True)
        }

    def scores(self, rollouts: Sequence[Transcript]) -> dict[str, Any]:
        """One instance's metrics, and its terms of any macro average."""
        scores: dict[str, Any] = instance_scores(rollouts)
        scores |= macro_terms(scores)
        if "success_rate" in scores:
            scores |= self.bounds.get(rollouts[0].instance, {})
        scores |= self.of_the_task
        return {name: score for name, score in scores.items() if name not in self.left_out}


class EpisodeRequest(Instance):
    """Asks for one rollout. The response is its transcript, as JSON."""

    def __init__(self, run: Run, doc: dict[str, Any], prompt: str, rollout: int, metadata: tuple[Any, ...]) -> None:
        super().__init__(REQUEST_TYPE, doc, (prompt, run.gen_kwargs), rollout, metadata)
        self.run = run

    @property
    def instance(self) -> dict[str, Any]:
        """The task's instance, as against lm-eval's name for a request."""
        return json.loads(self.doc["instance"])

    def episode(self) -> Episode:
        """The one to play."""
        episode: Episode = self.run.task.episode(self.instance, self.idx)
        episode.transcript.system = joined("\n\n", self.run.system or "", episode.transcript.system or "") or None
        return episode
