"""The part of the trainer that says how a run is going."""

import logging
import random
from pathlib import Path
from typing import Any

from transfer_queue import KVBatchMeta

from ragen_tasks.episode import StopReason
from verl_ext.trainer import scores
from verl_ext.trainer.resuming import ResumingTrainer

logger = logging.getLogger(__name__)


class ReportingTrainer(ResumingTrainer):
    """Logs the benchmark's metrics under lm-eval's names, keeps transcripts, and warns."""

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, Any]) -> KVBatchMeta:
        batch = super().step(metrics, timing_raw)
        groups = self.replay_buffer.take_transcripts("train")
        figures = scores.mean_scores(groups)
        if len(self._run.tasks) > 1:
            figures |= scores.scores_by_task(groups)
        for ours, verls in {"token_entropy": "actor/entropy", "grad_norm": "actor/grad_norm"}.items():
            if verls in metrics:
                figures[ours] = metrics[verls]
        metrics.update({f"ext/{name}": value for name, value in figures.items()})
        for warning in self._health.observe(metrics, self.config):
            logger.warning("Step %d: %s", self.global_steps, warning)
        every = self.config.trainer.test_freq
        if every > 0 and (self.global_steps % every == 0 or self.global_steps == self.total_training_steps):
            scores.write_transcripts(self._transcripts_file("train"), groups)
        return batch

    def _validate(self) -> dict[str, float]:
        metrics = super()._validate()
        groups = self.replay_buffer.take_transcripts("val")
        scores.write_transcripts(self._transcripts_file("validation"), groups)
        played = [group[0] for group in groups if group[0].stop_reason is not StopReason.FAILED]
        if count := min(self.config.trainer.log_val_generations, len(played)):
            shown = random.Random(0).sample(played, count)  # the same instances every time
            samples = [(episode.prompt, scores.dialogue(episode), episode.score) for episode in shown]
            self.validation_generations_logger.log(self.config.trainer.logger, samples, self.global_steps)
        return metrics | {f"val/{name}": score for name, score in scores.scores_by_task(groups).items()}

    def _maybe_log_val_generations(self, **_: Any) -> None:
        """`_validate` logs transcripts in place of decoded rows."""

    def _val_metrics_update(self, sources: Any, uids: Any, figures: Any, *args: Any, **kwargs: Any) -> Any:
        # With several rollouts verl bootstraps each figure of each instance 1,000 times, so it gets only the reward.
        return super()._val_metrics_update(sources, uids, {"reward": figures["reward"]}, *args, **kwargs)

    def _transcripts_file(self, split: str) -> Path:
        return Path(self.config.trainer.default_local_dir, "transcripts", f"{split}_{self.global_steps:06d}.jsonl")
