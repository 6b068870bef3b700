"""The trainer's collaborator that says how a run is going."""

import json
import logging
import random
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from verl.utils.tracking import ValidationGenerationsLogger

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.metrics import TokenTotals
from ragen_tasks.results.played import Credit
from ragen_tasks.results.steps import STEPS_FILE, Step, append_step
from ragen_tasks.utils.atomic import replacing
from verl_ext.config.view import RunConfig
from verl_ext.trainer.monitoring import scores
from verl_ext.trainer.monitoring.health import Health
from verl_ext.trainer.monitoring.lines import END, episode_lines, say, step_line
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.store import group_of, read_fields

logger = logging.getLogger(__name__)
#: The actor's metrics that are logged under our names too.
_ALIASES = {"token_entropy": "actor/entropy", "grad_norm": "actor/grad_norm"}
_GROUP_DROPPED = "verl's filter_groups dropped its group, or too few of its group have a score"


class RunTokens(BaseModel):
    """A run's totals, with the episodes that rejection dropped. Checkpoints hold them."""

    training: TokenTotals = TokenTotals()
    validation: TokenTotals = TokenTotals()

    def __str__(self) -> str:
        return f"training took {self.training}; validation took {self.validation}"


class Reporter:
    """Logs the benchmark's metrics under lm-eval's names, keeps transcripts, counts tokens, and warns.

    Without tasks it knows only each episode's reward, and leaves validation to verl.
    """

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._unreported: dict[str, dict[str, Transcript]] = defaultdict(dict)  # by partition and key
        self._credit: dict[str, Credit] | None = None  # of a step whose episodes are saved
        self.health = Health()
        self.tokens = RunTokens()

    def collect(self, records: Mapping[str, EpisodeRecord], partition_id: str) -> None:
        """Take a batch of `train` or `val` episodes, by their keys, with the failed ones."""
        self._unreported[partition_id] |= {key: record.transcript for key, record in records.items()}
        totals = TokenTotals.of(record.transcript for record in records.values())
        if partition_id == "train":
            self.tokens.training += totals
        else:
            self.tokens.validation += totals

    def collect_credit(
        self, step: int, steps: int, kept: Mapping[str, EpisodeRecord], rejected: Mapping[str, str]
    ) -> None:
        """If this step's episodes are to be saved, note the advantages that the update gets, or why it gets none."""
        periods = (self._config.ext.transcript_freq, self._config.trainer.test_freq)
        if self._config.ext.tasks and any(every > 0 and (step % every == 0 or step == steps) for every in periods):
            self._credit = {
                key: Credit(kept=True, advantages=own) for key, own in turn_advantages("train", kept).items()
            }
            self._credit |= {key: Credit(kept=False, reason=reason) for key, reason in rejected.items()}

    def report_step(self, step: int, steps: int, seconds: float, metrics: dict[str, Any]) -> None:
        """Add the scores of the step's episodes to verl's `metrics`, show the step, and warn of what they show."""
        episodes = self._unreported.pop("train", {})
        groups = _grouped(episodes)
        figures = scores.mean_scores(groups)
        if not self._config.ext.tasks:
            figures = {name: figures[name] for name in ("reward", "reward_std") if name in figures}
        if len(self._config.ext.tasks) > 1:
            figures |= scores.scores_by_task(groups)
        figures |= {ours: metrics[verls] for ours, verls in _ALIASES.items() if verls in metrics}
        metrics.update({f"ext/{name}": value for name, value in figures.items()})
        say(step_line(step, steps, metrics, seconds))
        logged = Step(step=step, metrics={name: own for name, own in metrics.items() if name.startswith("ext/")})
        try:
            logged.warnings = self.health.observe(metrics, self._config)
        finally:  # a step that stops the run tells most
            append_step(Path(self._config.trainer.default_local_dir), logged)
        for warning in logged.warnings:
            logger.warning("Step %d: %s", step, warning)
        if self._credit is not None:
            self._write_transcripts(f"train_{step:06d}", episodes, self._credit)
            self._credit = None

    def report_validation(self, step: int, table: ValidationGenerationsLogger) -> dict[str, float]:
        """The scores of the validation that has just ended. Some of its episodes go to `table`, and one is shown."""
        episodes = self._unreported.pop("val", {})
        groups, tasks = _grouped(episodes), self._config.ext.tasks
        figures = scores.scores_by_task(groups)
        for task in sorted({group[0].task for group in groups if f"{group[0].task}/reward" in figures}):
            success = f"success {figures[f'{task}/success_rate']:.1%}, " if tasks else ""
            say(f"validation at step {step}, {task}: {success}return {figures[f'{task}/reward']:.3f}")
        if not tasks:
            return {}
        self._write_transcripts(f"validation_{step:06d}", episodes)
        played = [group[0] for group in groups if group[0].stop_reason is not StopReason.FAILED]
        count = self._config.trainer.log_val_generations
        shown = random.Random(0).sample(played, min(max(count, 1), len(played)))  # the same instances every time
        if shown:
            say(episode_lines(shown[0]))
        if shown and count:
            samples = [(episode.prompt, scores.dialogue(episode), episode.score) for episode in shown]
            table.log(self._config.trainer.logger, samples, step)
        return {f"val/{name}": score for name, score in figures.items()}

    def report_end(self) -> None:
        """Print the run's token totals, and how to see its episodes."""
        folder = Path(self._config.trainer.default_local_dir)
        if (folder / "transcripts").is_dir() or (folder / STEPS_FILE).exists():
            say(f"to see the run: ragen-tasks report {shlex.quote(str(folder))}")
        say(f"{END}: {self.tokens}." if self._config.ext.tasks else f"{END}.")

    def _write_transcripts(
        self, name: str, episodes: Mapping[str, Transcript], credit: Mapping[str, Credit] | None = None
    ) -> None:
        """A JSON line for each key's episode. In training, one that has no `credit` never reached rejection."""
        path = Path(self._config.trainer.default_local_dir, "transcripts", f"{name}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
            for key, transcript in episodes.items():
                fields = transcript.model_dump(mode="json")
                if credit is not None:
                    has_failed = transcript.stop_reason is StopReason.FAILED
                    dropped = Credit(kept=False, reason="it has no score" if has_failed else _GROUP_DROPPED)
                    fields["training"] = credit.get(key, dropped).model_dump(exclude_none=True)
                file.write(json.dumps(fields, separators=(",", ":")) + "\n")


def _grouped(episodes: Mapping[str, Transcript]) -> list[list[Transcript]]:
    groups = defaultdict(list)
    for key, transcript in episodes.items():
        groups[group_of(key)].append(transcript)
    return list(groups.values())


def turn_advantages(partition_id: str, kept: Mapping[str, EpisodeRecord]) -> dict[str, list[float]]:
    """For each episode, by its key, the mean over each reply's tokens of the advantage that the update gets."""
    means = {}
    for key, fields in read_fields(partition_id, list(kept), ["advantages"]).items():
        spans = zip(kept[key].reply_starts, kept[key].reply_tokens, strict=True)
        replies = [fields["advantages"][start : start + length] for start, length in spans]
        means[key] = [round(float(reply.mean()), 6) if len(reply) else 0.0 for reply in replies]
    return means
