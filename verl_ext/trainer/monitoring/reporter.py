"""The trainer's collaborator that says how a run is going."""

import logging
import random
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from verl.utils.tracking import ValidationGenerationsLogger

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.metrics import TokenTotals
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.batches import group_of
from verl_ext.trainer.monitoring import scores
from verl_ext.trainer.monitoring.health import Health
from verl_ext.trainer.monitoring.tokens import RunTokens
from verl_ext.trainer.record import EpisodeRecord

logger = logging.getLogger(__name__)

#: The actor's metrics that are logged under our names too.
_ALIASES = {"token_entropy": "actor/entropy", "grad_norm": "actor/grad_norm"}


class Reporter:
    """Logs the benchmark's metrics under lm-eval's names, keeps transcripts, counts tokens, and warns."""

    def __init__(self, config: DictConfig, ext: ExtSettings) -> None:
        self._config, self._ext = config, ext
        self._unreported: dict[str, list[list[Transcript]]] = defaultdict(list)  # by partition, a list an instance
        self.health = Health()
        self.tokens = RunTokens()

    def collect(self, records: Mapping[str, EpisodeRecord], partition_id: str) -> None:
        """Take a batch of `train` or `val` episodes, by their keys, with the failed ones."""
        groups = defaultdict(list)
        for key, record in records.items():
            groups[group_of(key)].append(record.transcript)
        self._unreported[partition_id] += groups.values()
        totals = TokenTotals.of(record.transcript for record in records.values())
        if partition_id == "train":
            self.tokens.training += totals
        else:
            self.tokens.validation += totals

    def report_step(self, step: int, is_last: bool, metrics: dict[str, Any]) -> None:
        """Add the scores of the step's episodes to verl's `metrics`, and warn of what they show."""
        groups = self._unreported.pop("train", [])
        figures = scores.mean_scores(groups)
        if len(self._ext.tasks) > 1:
            figures |= scores.scores_by_task(groups)
        figures |= {ours: metrics[verls] for ours, verls in _ALIASES.items() if verls in metrics}
        metrics.update({f"ext/{name}": value for name, value in figures.items()})
        for warning in self.health.observe(metrics, self._config, self._ext):
            logger.warning("Step %d: %s", step, warning)
        every = self._config.trainer.test_freq
        if every > 0 and (step % every == 0 or is_last):
            scores.write_transcripts(self._transcripts_file("train", step), groups)

    def report_validation(self, step: int, table: ValidationGenerationsLogger) -> dict[str, float]:
        """The scores of the validation that has just ended. Some of its episodes go to `table`."""
        groups = self._unreported.pop("val", [])
        scores.write_transcripts(self._transcripts_file("validation", step), groups)
        played = [group[0] for group in groups if group[0].stop_reason is not StopReason.FAILED]
        if count := min(self._config.trainer.log_val_generations, len(played)):
            shown = random.Random(0).sample(played, count)  # the same instances every time
            samples = [(episode.prompt, scores.dialogue(episode), episode.score) for episode in shown]
            table.log(self._config.trainer.logger, samples, step)
        return {f"val/{name}": score for name, score in scores.scores_by_task(groups).items()}

    def report_end(self) -> None:
        """Print the run's token totals."""
        print(f"verl_ext: {self.tokens}.", flush=True)

    def _transcripts_file(self, split: str, step: int) -> Path:
        return Path(self._config.trainer.default_local_dir, "transcripts", f"{split}_{step:06d}.jsonl")
