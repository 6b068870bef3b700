"""Keeping episodes with infrastructure errors out of training and validation, and counting them."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, Protocol

from omegaconf import DictConfig, OmegaConf
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.utils.import_utils import load_extern_object

from ragen_tasks.episode.transcript import Transcript, failures_in_words
from ragen_tasks.errors import InputError
from ragen_tasks.user_code.blame import ENOUGH_EPISODES
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.store import group_of

logger = logging.getLogger(__name__)


def rows_to_keep(groups: Sequence[str], failures: Sequence[str | None], min_group: int) -> list[bool]:
    """The rows that did not fail, and whose group has at least `min_group` such rows.

    GRPO would give a group's only survivor its raw reward as its advantage.
    """
    survivors = Counter(group for group, failure in zip(groups, failures, strict=True) if failure is None)
    return [failure is None and survivors[group] >= min_group for group, failure in zip(groups, failures, strict=True)]


class Screen:
    """Applies `ext.max_failed_share` to each batch of episodes."""

    def __init__(self, config: DictConfig, ext: ExtSettings) -> None:
        rollout = config.actor_rollout_ref.rollout
        self._rollouts = {"train": rollout.n, "val": rollout.val_kwargs.n}
        has_group_baseline = config.algorithm.adv_estimator != "gae"
        self._min_group = {"train": min(rollout.n, 2) if has_group_baseline else 1, "val": 1}
        self._max_failed_share = ext.max_failed_share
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
        causes = Counter(filter(None, failures)) + Counter({"lost by verl; see the log above": expected - len(records)})
        if failed := causes.total():
            [(cause, _)] = causes.most_common(1)
            report = f"{failed} of {expected} {partition_id} episodes failed, most often with: {cause}"
            if named := [record.transcript for record in records.values() if record.failure]:
                report += f"\n{failures_in_words(named)}"
            if failed > self._max_failed_share * expected or not kept:
                raise RuntimeError(f"{report}\nThat is too many to go on; see ext.max_failed_share.")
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


logger = logging.getLogger(__name__)

_BATCHES_BETWEEN_WARNINGS = 5


class Refills:
    """Keeps every episode of a step, also those that verl drops, and stops the run if the step cannot be filled."""

    def __init__(
        self, config: DictConfig, ext: ExtSettings, read: Callable[[KVBatchMeta], dict[str, EpisodeRecord]]
    ) -> None:
        self._read, self._max_failed_share = read, ext.max_failed_share
        self._instances, self._rollouts = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
        self._max_batches = config.algorithm.filter_groups.max_num_gen_batches if config.algorithm.filter_groups else 0
        self.played: dict[str, EpisodeRecord] = {}
        self.groups: set[str] = set()
        self._warned_at = 0

    def take(self) -> dict[str, EpisodeRecord]:
        """The episodes so far, by their keys. The next step starts with none."""
        played, self.played, self.groups, self._warned_at = self.played, {}, set(), 0
        return played

    def add(self, groups: Collection[str], batch: KVBatchMeta) -> None:
        """Take the episodes of groups that have ended. Too many failures raise `RuntimeError`."""
        self.groups.update(groups)
        self.played |= self._read(batch)
        failed = [record.transcript for record in self.failed().values()]
        causes = Counter(transcript.failure for transcript in failed)
        asked = len(self.groups) * self._rollouts
        causes["lost by verl; see its log"] = asked - len(self.played)
        if causes.total() > self._max_failed_share * max(asked, self._instances * self._rollouts):
            raise RuntimeError(
                f"{causes.total()} of {asked} train episodes failed, most often with: {causes.most_common(1)[0][0]}\n"
                f"{failures_in_words(failed)}\nThat is too many to go on; see ext.max_failed_share."
            )

    def failed(self) -> dict[str, EpisodeRecord]:
        """Those with an infrastructure error, by their keys."""
        return {key: record for key, record in self.played.items() if record.failure}

    def check_progress(self, usable: int) -> None:
        """Given how many groups have passed the filter, apply `algorithm.filter_groups.max_num_gen_batches`."""
        batches = len(self.groups) // self._instances
        if usable >= self._instances:
            return
        finding = (
            f"Of {len(self.groups)} instances, only {usable} have rollouts that differ, and a step needs "
            f"{self._instances}: the others are too hard or too easy for the model."
        )
        if 0 < self._max_batches <= batches:
            raise RuntimeError(f"{finding} Train on others, or raise algorithm.filter_groups.max_num_gen_batches.")
        if batches >= self._warned_at + _BATCHES_BETWEEN_WARNINGS:
            self._warned_at = batches
            logger.warning("%s", finding)


class Listener(Protocol):
    """What the buffer asks of the trainer."""

    refills: Refills

    def check_workers(self) -> None:
        """Raise if the episodes that the buffer waits for cannot come."""

    def screen_batch(self, batch: KVBatchMeta, instances: int, metrics: dict[str, Any]) -> KVBatchMeta:
        """The part of `batch` to go on with."""


class ScreenedBuffer(ReplayBuffer):
    """Every batch of episodes passes through it, in training and in validation."""

    listener: Listener  # the trainer sets it once verl has made the buffer

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        """Wait for the episodes of `batch_size` instances, and screen them."""
        self._waiting_since = time.monotonic()
        batch, metrics = super().sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        return self.listener.screen_batch(batch, batch_size, metrics), metrics

    def _dapo_filtered_keys(self, partition_id: str) -> tuple[set[str], Counter[float]]:
        if partition_id != "train" or not (self.filter_groups_metric or self.sync_refill_failed_groups):
            return super()._dapo_filtered_keys(partition_id)
        refills, rows, finished = self.listener.refills, self.partitions["train"], self.finished_keys["train"]
        ended = finished | self.failure_keys["train"]
        if new := ended - refills.groups:
            keys = [key for key in rows if group_of(key) in new]
            refills.add(new, KVBatchMeta(partition_id="train", keys=keys, tags=[rows[key] for key in keys]))
        if not self.filter_groups_metric:
            return set(), Counter()

        # verl compares only the episodes that did not fail. A group with too few of them is dropped too.
        failed = refills.failed()
        scored = {key: rows[key] for key in refills.played if key in rows and key not in failed}
        sizes = Counter(map(group_of, scored))
        too_small = {group for group in ended if sizes[group] < 2}
        self.partitions["train"], self.finished_keys["train"] = scored, ended - too_small
        try:
            alike, values = super()._dapo_filtered_keys("train")
        finally:
            self.partitions["train"], self.finished_keys["train"] = rows, finished
        refills.check_progress(usable=len(ended - alike - too_small))
        return alike | too_small, values

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        self.listener.check_workers()
        # verl's 2 s is longer than a small model's whole step, but each poll lists every row in the store.
        self.poll_interval = min(max(0.05, (time.monotonic() - self._waiting_since) / 30), 1.0)
        return super()._wait_for_next_poll(partition_id, last_debug_time)


def use_screened_buffer(config: DictConfig) -> None:
    """Make `make_buffer` the custom sampler. What was set before travels to it in `sampler_kwargs`."""
    sampler = config.trainer.v1.sampler
    earlier = {
        "custom_sampler": sampler.custom_sampler,
        "sampler_kwargs": sampler.sampler_kwargs,
        "refilling": {} if _is_named(sampler.custom_sampler) else _refilling(config),
    }
    sampler.sampler_kwargs = OmegaConf.create(earlier)
    sampler.custom_sampler = {"path": f"pkg://{__name__}", "name": make_buffer.__name__}


def make_buffer(trainer_mode: str, sampler_kwargs: DictConfig, **arguments: Any) -> ScreenedBuffer:
    """The buffer that verl would have made, with `ScreenedBuffer` mixed in. verl calls this as it would a class."""
    base = users_sampler(sampler_kwargs.custom_sampler)
    if base is None:
        base = ReplayBuffer if trainer_mode == "sync" else ReplayBufferAsync
    screened = type(f"Screened{base.__name__}", (ScreenedBuffer, base), {})
    arguments |= sampler_kwargs.refilling
    return screened(trainer_mode=trainer_mode, sampler_kwargs=sampler_kwargs.sampler_kwargs, **arguments)


def users_sampler(custom_sampler: DictConfig | None) -> type[ReplayBuffer] | None:
    """The class that the user's `trainer.v1.sampler.custom_sampler` names, if it names one."""
    if custom_sampler is None or not _is_named(custom_sampler):
        return None
    sampler = load_extern_object(custom_sampler.path, custom_sampler.name)
    if not (isinstance(sampler, type) and issubclass(sampler, ReplayBuffer)):
        raise InputError(
            f"trainer.v1.sampler.custom_sampler: {custom_sampler.name} must be a subclass of verl's ReplayBuffer, "
            "so that failed episodes and dead workers are noticed."
        )
    return sampler


def _is_named(custom_sampler: DictConfig | None) -> bool:
    return bool(custom_sampler and custom_sampler.get("path") and custom_sampler.get("name"))


def _refilling(config: DictConfig) -> dict[str, Any]:
    """The arguments for DAPO's filter and for replacing failed groups, which verl withholds from a custom sampler."""
    dapo, data = config.algorithm.filter_groups, config.data
    filters = bool(dapo and dapo.enable)
    refills = config.trainer.v1.sampler.sync_refill_failed_groups
    return {
        "filter_groups_metric": dapo.metric if filters else None,
        "max_inflight_gen_batches": dapo.max_inflight_gen_batches if filters else 1,
        "sync_refill_failed_groups": refills,
        "train_batch_size": data.train_batch_size,
        "gen_batch_size": 1 if filters or refills else data.get("gen_batch_size") or data.train_batch_size,
    }
