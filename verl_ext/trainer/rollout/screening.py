"""Keeping episodes with infrastructure errors out of training and validation, and counting them."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from ragen_tasks.episode.transcript import Transcript, failures_in_words
from ragen_tasks.user_code.blame import ENOUGH_EPISODES
from verl_ext.config.view import RunConfig
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.store import group_of

if TYPE_CHECKING:
    from verl_ext.trainer.trainer import ExtTrainer

logger = logging.getLogger(__name__)

_BATCHES_BETWEEN_WARNINGS = 5


def rows_to_keep(groups: Sequence[str], failures: Sequence[str | None], min_group: int) -> list[bool]:
    """The rows that did not fail, and whose group has at least `min_group` such rows.

    GRPO would give a group's only survivor its raw reward as its advantage.
    """
    survivors = Counter(group for group, failure in zip(groups, failures, strict=True) if failure is None)
    return [failure is None and survivors[group] >= min_group for group, failure in zip(groups, failures, strict=True)]


class Screen:
    """Applies `ext.max_failed_share` to each batch of episodes."""

    def __init__(self, config: RunConfig) -> None:
        self._rollouts = {"train": config.rollouts, "val": config.rollout.val_kwargs.n}
        has_group_baseline = config.algorithm.adv_estimator != "gae"
        self._min_group = {"train": min(config.rollouts, 2) if has_group_baseline else 1, "val": 1}
        self._max_failed_share = config.ext.max_failed_share
        self._code_has_worked = False

    def apply(
        self, records: Mapping[str, EpisodeRecord], partition_id: str, instances: int
    ) -> tuple[dict[str, EpisodeRecord], dict[str, float]]:
        """The records to go on with, by their keys, and their metrics. Too many failures raise `RuntimeError`.

        `partition_id` is `train` or `val`, and `instances` is how many verl was asked to play.
        """
        failures = [record.failure for record in records.values()]
        keep = rows_to_keep(list(map(group_of, records)), failures, self._min_group[partition_id])
        kept = {key: records[key] for key, is_kept in zip(records, keep, strict=True) if is_kept}

        expected = instances * self._rollouts[partition_id]
        failed, report = _check_failures(
            records, expected, partition_id, self._max_failed_share * expected if kept else 0
        )
        if failed:
            logger.warning("%s\nThey are left out.", report)
        self._check_for_bugs([record.transcript for record in kept.values()])

        counts = defaultdict(list)
        for record in kept.values():
            for name, count in record.counts.items():
                counts[name].append(count)
        metrics = {f"ext/{name}_per_episode": fmean(values) for name, values in counts.items()}
        if errors := sum(record.transcript.failure is not None for record in kept.values()):
            metrics["ext/action_errors"] = errors
        return kept, {**metrics, "ext/failed_episodes": failed}

    def _check_for_bugs(self, episodes: Sequence[Transcript]) -> None:
        """Each worker watches its own episodes, and in a short run may see too few."""
        self._code_has_worked |= any(episode.failure is None for episode in episodes)
        if not self._code_has_worked and len(episodes) >= ENOUGH_EPISODES:
            raise RuntimeError(f"The task's code has failed in every episode.\n{failures_in_words(episodes)}")


def _check_failures(
    records: Mapping[str, EpisodeRecord], asked: int, partition_id: str, most: float
) -> tuple[int, str]:
    """How many of the episodes that were asked for failed or are lost, and why. Over `most` raise `RuntimeError`."""
    failed = [record for record in records.values() if record.failure]
    causes = Counter(record.failure for record in failed)
    causes["lost by verl; see its log"] = asked - len(records)
    report = (
        f"{causes.total()} of {asked} {partition_id} episodes failed, most often with: {causes.most_common()[0][0]}"
    )
    if failed:
        report += f"\n{failures_in_words([record.transcript for record in failed])}"
    if causes.total() > most:
        raise RuntimeError(f"{report}\nThat is too many to go on; see ext.max_failed_share.")
    return causes.total(), report


class ScreenedBuffer(ReplayBuffer):
    """Goes before verl's replay buffer, or the user's. Every batch of episodes passes through it to the trainer.

    Where verl drops and replaces groups, as under DAPO's filter or `colocate_async`, it keeps their records, and stops
    a step that would go on for ever.
    """

    trainer: "ExtTrainer"

    @classmethod
    def mix_into(cls, buffer: ReplayBuffer, trainer: "ExtTrainer") -> None:
        """Extend the buffer that verl has made. As a custom sampler, it would not be given the filter's arguments."""
        buffer.__class__ = type(f"Screened{type(buffer).__name__}", (cls, type(buffer)), {})
        buffer.trainer = trainer

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        """Wait for the episodes of `batch_size` instances, and screen them."""
        self._played: dict[str, EpisodeRecord] = {}
        self._groups: set[str] = set()
        self._waiting_since, self._warned_at = time.monotonic(), 0
        batch, metrics = super().sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        waiting = self.partitions[partition_id].keys() - batch.keys  # for a later step, which will count them
        played = {key: record for key, record in self._played.items() if key not in waiting}
        return self.trainer.screen_batch(batch, batch_size, metrics, played), metrics

    def _dapo_filtered_keys(self, partition_id: str) -> tuple[set[str], Counter[float]]:
        replaces_groups = self.filter_groups_metric or self.sync_refill_failed_groups or self.trainer.settings.is_async
        if partition_id != "train" or not replaces_groups:
            return super()._dapo_filtered_keys(partition_id)
        rows, finished = self.partitions["train"], self.finished_keys["train"]
        ended = finished | self.failure_keys["train"]
        if new := ended - self._groups:
            self._take_groups(new, {key: tag for key, tag in rows.items() if group_of(key) in new})
        if not self.filter_groups_metric:
            return set(), Counter()

        # verl compares only the episodes that did not fail. A group with too few of them is dropped too.
        scored = {key: rows[key] for key, record in self._played.items() if key in rows and not record.failure}
        sizes = Counter(map(group_of, scored))
        too_small = {group for group in ended if sizes[group] < 2}
        self.partitions["train"], self.finished_keys["train"] = scored, ended - too_small
        try:
            alike, values = super()._dapo_filtered_keys("train")
        finally:
            self.partitions["train"], self.finished_keys["train"] = rows, finished
        self._check_progress(usable=len(ended - alike - too_small))
        return alike | too_small, values

    def _take_groups(self, groups: set[str], tags: dict[str, Any]) -> None:
        config = self.trainer.settings
        self._groups |= groups
        self._played |= self.trainer.read(KVBatchMeta(partition_id="train", keys=list(tags), tags=list(tags.values())))
        most = config.ext.max_failed_share * max(len(self._groups), config.batch_size) * config.rollouts
        _check_failures(self._played, len(self._groups) * config.rollouts, "train", most)

    def _check_progress(self, usable: int) -> None:
        """Given how many groups have passed the filter, apply `algorithm.filter_groups.max_num_gen_batches`."""
        config = self.trainer.settings
        if usable >= config.batch_size:
            return
        batches = len(self._groups) // config.batch_size
        finding = (
            f"Of {len(self._groups)} instances, only {usable} have rollouts that differ, and a step needs "
            f"{config.batch_size}: the others are too hard or too easy for the model."
        )
        if 0 < config.algorithm.filter_groups.max_num_gen_batches <= batches:
            raise RuntimeError(f"{finding} Train on others, or raise algorithm.filter_groups.max_num_gen_batches.")
        if batches >= self._warned_at + _BATCHES_BETWEEN_WARNINGS:
            self._warned_at = batches
            logger.warning("%s", finding)

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        self.trainer.heartbeat.check()
        # verl's 2 s is longer than a small model's whole step, but each poll lists every row in the store.
        self.poll_interval = min(max(0.05, (time.monotonic() - self._waiting_since) / 30), 1.0)
        return super()._wait_for_next_poll(partition_id, last_debug_time)
