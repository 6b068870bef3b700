"""Keeping failed episodes out of training and validation, and counting them."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from statistics import fmean
from typing import Any

import transfer_queue as tq
from transfer_queue import KVBatchMeta

logger = logging.getLogger(__name__)


def rows_to_keep(groups: Sequence[str], failures: Sequence[str | None], min_group: int) -> list[bool]:
    """The rows that did not fail, and whose group has at least `min_group` such rows.

    GRPO would give a group's only survivor its raw reward as its advantage.
    """
    survivors = Counter(group for group, failure in zip(groups, failures, strict=True) if failure is None)
    return [failure is None and survivors[group] >= min_group for group, failure in zip(groups, failures, strict=True)]


class ScreenedBuffer:
    """Stands in front of verl's replay buffer, through which every batch of episodes passes."""

    def __init__(self, buffer: Any, config: Any) -> None:
        self._buffer, self._config = buffer, config

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        batch, metrics = self._buffer.sample(
            global_steps=global_steps, partition_id=partition_id, batch_size=batch_size
        )
        rollout, training = self._config.actor_rollout_ref.rollout, partition_id == "train"
        extras = extra_fields(batch.keys, partition_id)
        failures = [extra.get("failure") for extra in extras]
        expected = batch_size * (rollout.n if training else rollout.val_kwargs.n)
        causes = Counter(filter(None, failures)) + Counter({"lost by verl; see the log above": expected - len(batch)})
        grouped = training and self._config.algorithm.adv_estimator != "gae"
        keep = rows_to_keep([key.split("_")[0] for key in batch.keys], failures, min(rollout.n, 2) if grouped else 1)

        if failed := causes.total():
            [(cause, _)] = causes.most_common(1)
            report = f"{failed} of {expected} {partition_id} episodes failed, most often with: {cause}"
            if failed > self._config.ext.max_failed_share * expected or not any(keep):
                raise RuntimeError(f"{report}\nThat is too many to go on; see ext.max_failed_share.")
            logger.warning("%s\nThey are left out.", report)
        rows = [i for i, kept in enumerate(keep) if kept]

        counts = [extras[i]["counts"] for i in rows]
        for name in {name for episode in counts for name in episode}:
            metrics[f"ext/{name}_per_episode"] = fmean(episode[name] for episode in counts if name in episode)
        metrics["ext/success_rate"] = fmean(extras[i]["reward_extra_info"]["success_rate"] for i in rows)
        metrics["ext/failed_episodes"] = failed
        return only(batch, keep), metrics


def only(batch: KVBatchMeta, keep: Sequence[bool]) -> KVBatchMeta:
    """The kept rows. The others leave the store now, since verl clears only those that reach the end of a step."""
    if dropped := [key for key, kept in zip(batch.keys, keep, strict=True) if not kept]:
        tq.kv_clear(dropped, batch.partition_id)
    keys, tags = list(compress(batch.keys, keep)), list(compress(batch.tags, keep))
    return KVBatchMeta(partition_id=batch.partition_id, keys=keys, tags=tags, extra_info=batch.extra_info)


def extra_fields(keys: list[str], partition_id: str) -> list[dict[str, Any]]:
    """What the agent loop said of each row."""
    if not keys:
        return []
    return (
        tq.kv_batch_get(keys=keys, partition_id=partition_id, select_fields=["extra_fields"])
        .pop("extra_fields")
        .tolist()
    )
