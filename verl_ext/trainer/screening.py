"""Keeping failed episodes out of training and validation, and counting them."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import transfer_queue as tq
from transfer_queue import KVBatchMeta

from ragen_tasks.episode import Transcript

logger = logging.getLogger(__name__)


def rows_to_keep(groups: Sequence[str], failures: Sequence[str | None], min_group: int) -> list[bool]:
    """The rows that did not fail, and whose group has at least `min_group` such rows.

    GRPO would give a group's only survivor its raw reward as its advantage.
    """
    survivors = Counter(group for group, failure in zip(groups, failures, strict=True) if failure is None)
    return [failure is None and survivors[group] >= min_group for group, failure in zip(groups, failures, strict=True)]


class ScreenedBuffer:
    """Stands in front of verl's replay buffer, through which every batch of episodes passes."""

    def __init__(self, buffer: Any, config: Any, while_waiting: Callable[[], None]) -> None:
        self._buffer, self._config = buffer, config
        #: What the agent loop said of each row of the last batch.
        self.reports: dict[str, dict[str, Any]] = {}
        self._transcripts: dict[str, list[list[Transcript]]] = defaultdict(list)
        self._asked = 0.0
        sleep = buffer._wait_for_next_poll  # its loop has no time limit and no hook

        def check_and_sleep(*args: Any) -> Any:
            while_waiting()
            # verl's 2 s is longer than a small model's whole step, but each poll lists every row in the store.
            buffer.poll_interval = min(max(0.05, (time.monotonic() - self._asked) / 30), 1.0)
            return sleep(*args)

        buffer._wait_for_next_poll = check_and_sleep

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        self._asked = time.monotonic()
        batch, metrics = self._buffer.sample(
            global_steps=global_steps, partition_id=partition_id, batch_size=batch_size
        )
        rollout, training = self._config.actor_rollout_ref.rollout, partition_id == "train"
        # In an order that does not depend on which episode ended first, so that a run can be repeated.
        self.reports = dict(sorted(_reports(batch).items(), key=lambda item: item[1]["place"]))
        groups, failures = (
            [key.split("_")[0] for key in self.reports],
            [r.get("failure") for r in self.reports.values()],
        )
        expected = batch_size * (rollout.n if training else rollout.val_kwargs.n)
        causes = Counter(filter(None, failures)) + Counter({"lost by verl; see the log above": expected - len(batch)})
        grouped = training and self._config.algorithm.adv_estimator != "gae"
        keep = rows_to_keep(groups, failures, min(rollout.n, 2) if grouped else 1)

        if failed := causes.total():
            [(cause, _)] = causes.most_common(1)
            report = f"{failed} of {expected} {partition_id} episodes failed, most often with: {cause}"
            if failed > self._config.ext.max_failed_share * expected or not any(keep):
                raise RuntimeError(f"{report}\nThat is too many to go on; see ext.max_failed_share.")
            logger.warning("%s\nThey are left out.", report)

        by_group = defaultdict(list)
        for group, own in zip(groups, self.reports.values(), strict=True):
            by_group[group].append(Transcript.model_validate_json(own["transcript"]))
        self._transcripts[partition_id] += by_group.values()
        kept = [key for key, is_kept in zip(self.reports, keep, strict=True) if is_kept]
        counts = [self.reports[key]["counts"] for key in kept]
        for name in {name for episode in counts for name in episode}:
            metrics[f"ext/{name}_per_episode"] = fmean(episode[name] for episode in counts if name in episode)
        metrics["ext/failed_episodes"] = failed
        return only(batch, kept), metrics

    def take_transcripts(self, partition_id: str) -> list[list[Transcript]]:
        """Those that have passed since the last call, failed ones too, in a list for each instance."""
        return self._transcripts.pop(partition_id, [])


def only(batch: KVBatchMeta, keys: Sequence[str]) -> KVBatchMeta:
    """These rows, in this order. The others leave the store now: verl clears only those that reach a step's end."""
    tags = dict(zip(batch.keys, batch.tags, strict=True))
    if dropped := list(tags.keys() - keys):
        tq.kv_clear(dropped, batch.partition_id)
    return KVBatchMeta(
        partition_id=batch.partition_id, keys=list(keys), tags=[tags[key] for key in keys], extra_info=batch.extra_info
    )


def _reports(batch: KVBatchMeta) -> dict[str, dict[str, Any]]:
    if not batch.keys:
        return {}
    data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=["extra_fields"])
    return dict(zip(batch.keys, data.pop("extra_fields").tolist(), strict=True))
