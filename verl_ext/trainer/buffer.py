"""Our `trainer.v1.sampler.custom_sampler`: verl's replay buffer, or the user's, with the trainer listening in."""

import time
from collections import Counter
from typing import Any, Protocol

from omegaconf import DictConfig, OmegaConf
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.utils.import_utils import load_extern_object

from ragen_tasks.errors import InputError
from verl_ext.trainer.batches import group_of
from verl_ext.trainer.refills import Refills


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
