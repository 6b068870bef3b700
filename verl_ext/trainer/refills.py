"""Watching a step whose groups verl drops and replaces, as under DAPO's filter. Left alone it could go on for ever."""

import logging
from collections import Counter
from collections.abc import Callable, Collection

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from ragen_tasks.episode.transcript import failures_in_words
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.record import EpisodeRecord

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
