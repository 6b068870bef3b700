"""Keeping failed episodes out of training and validation, and counting them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from omegaconf import DictConfig

from ragen_tasks.episode.transcript import Transcript, failures_in_words
from ragen_tasks.user_code.blame import ENOUGH_EPISODES
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.batches import group_of
from verl_ext.trainer.record import EpisodeRecord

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
