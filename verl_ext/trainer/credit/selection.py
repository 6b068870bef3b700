"""What is settled from all of a step's episodes, before any is dropped: their advantages, and which are kept."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ragen_tasks.episode import Transcript
from ragen_tasks.user_code.loading import load_function
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.utils.threads import run_blocking
from verl_ext.algorithms import rejection
from verl_ext.algorithms.advantages import Floats, group_moments, members
from verl_ext.config.view import RunConfig
from verl_ext.trainer.credit.assignment import Advantage, Assigner
from verl_ext.trainer.rollout.records import EpisodeRecord

logger = logging.getLogger(__name__)


class Selector:
    """Applies `ext.rewards` and `ext.rejection` to a step's episodes. Sizes count instances, as verl's do."""

    def __init__(self, config: RunConfig) -> None:
        ext = config.ext
        self._assigner, self._kinds, self._rollouts = Assigner(config), list(ext.rewards.weights), config.rollouts
        self.rejection, self._has_teacher = ext.rejection, config.teacher is not None
        self._own_rule = OwnRule(ext.rejection.rule, ext.hang_seconds) if ":" in ext.rejection.rule else None
        # verl pads a batch to whole mini-batches, which would eat the saving, so whole ones are kept.
        self.mini_batch = math.lcm(*(config.select(f"{role}.ppo_mini_batch_size") for role in config.trained_roles))
        # Ranking groups of one would be ranking by reward, which drops the negative examples.
        self.rejects = self._own_rule is not None or (self.rejection.rule != "none" and self._rollouts > 1)
        self.quota = rejection.whole_batches(self.rejection.keep * config.batch_size, self.mini_batch)
        self.rejected: dict[str, str] = {}  # for each key that the latest selection dropped, why

    def select(self, episodes: Mapping[str, EpisodeRecord]) -> tuple[dict[str, Advantage], dict[str, float]]:
        """The advantages of the episodes to train on, by their keys, and the step's metrics."""
        keys = sorted(episodes, key=lambda key: (episodes[key].group, episodes[key].sample))
        assigned = self._assigner.assign([episodes[key] for key in keys])
        scores = [sum(own.turn_rewards) for own in assigned]
        groups = [own.record.group for own in assigned]
        information = rejection.information(scores, [own.credit.any() for own in assigned], groups)
        if self._rollouts > 1 and not (information.any() or self._has_teacher):
            logger.warning(
                "This batch has nothing to learn from: no instance's rollouts differ in reward (mean outcome %.3g). "
                "If that goes on, the instances are too hard or too easy for the model, or the temperature is too low. "
                "A model whose replies are malformed needs `verl-ext warmup` first.",
                fmean(scores),
            )
        kept = self._keep(assigned, information)
        metrics = self._metrics(assigned, kept) | {"outcome_spread_fraction": (information == 2).mean()}
        self.rejected = {keys[i]: reason for i, reason in self._reasons(assigned, kept)}
        chosen = {keys[i]: assigned[i] for i in np.flatnonzero(kept)}
        return chosen, {f"ext/{name}": float(value) for name, value in metrics.items()}

    def _keep(self, assigned: Sequence[Advantage], information: NDArray[np.int_]) -> NDArray[np.bool_]:
        rule, count = self.rejection.rule, self.quota
        groups, totals = [own.record.group for own in assigned], np.array([own.total for own in assigned])
        transcripts = [own.record.transcript for own in assigned]
        if not self.rejects:
            return np.ones(len(groups), dtype=bool)
        if self._own_rule:
            return rejection.best_groups([self._own_rule.scores(totals, transcripts, groups)], groups, count)

        first = []
        if len(set(tasks := [transcript.task for transcript in transcripts])) > 1:
            # Tasks reward on scales of their own, and only success means the same in all.
            totals = rejection.on_one_scale(totals, tasks)
            first = [rejection.spread([transcript.success for transcript in transcripts], groups) > 0]
        if rule == "paper":
            return rejection.best_episodes(rejection.trajectory_score(totals, groups), groups, count * self._rollouts)
        if rule == "upper_bound":
            bounds = rejection.upper_bound(totals, groups, self.rejection.k)
            return rejection.best_groups([*first, information, bounds], groups, count)
        spreads = rejection.spread(totals, groups)
        if self.rejection.is_top_p:
            top_p_count = rejection.top_p_count if rule == "top_p" else rejection.softmax_top_p_count
            count = top_p_count(spreads, groups, self.rejection.top_p)
        return rejection.best_groups([*first, spreads], groups, rejection.whole_batches(count, self.mini_batch))

    def _reasons(self, assigned: Sequence[Advantage], kept: NDArray[np.bool_]) -> Iterator[tuple[int, str]]:
        means, stds = group_moments([own.total for own in assigned], [own.record.group for own in assigned])
        rule = "your own rule" if self._own_rule else f"the rule {self.rejection.rule}"
        ranking = f"rejection kept {kept.sum()} of {len(kept)} episodes, and {rule} ranked this one lower"
        for i in map(int, np.flatnonzero(~kept)):
            yield i, f"{ranking}. Its group's rewards have mean {means[i]:.3g} and standard deviation {stds[i]:.3g}"

    def _metrics(self, assigned: Sequence[Advantage], kept: NDArray[np.bool_]) -> dict[str, float]:
        records, totals = [own.record for own in assigned], np.array([own.total for own in assigned])
        metrics = {
            "kept_fraction": kept.mean(),
            "kept_token_fraction": np.average(kept, weights=[record.packed_tokens for record in records]),
            "reward_before_rejection": totals.mean(),
            "reward_after_rejection": totals[kept].mean(),
        }
        if len(rows_of := members([record.transcript.task for record in records])) > 1:
            metrics |= {f"{task}/kept_fraction": kept[rows].mean() for task, rows in rows_of.items()}
        by_action = [(own.outcome * own.outcome_mask + own.credit) * own.record.reply_tokens for own in assigned]
        for name, sign in {"positive": 1, "negative": -1}.items():
            mass = np.array([(sign * own).clip(min=0).sum() for own in by_action])
            if mass.any():
                metrics[f"{name}_advantage_kept"] = np.average(kept, weights=mass)
        for kind in self._kinds:
            ratings = (rating for record in records for rating in record.process_rewards.get(kind, ()))
            if earned := [rating for rating in ratings if rating is not None]:
                metrics[f"reward/{kind}"] = fmean(earned)
        return metrics


class OwnRule:
    """A user's `function(rewards, transcripts)` scores the rollouts of one instance, and the best groups are kept."""

    def __init__(self, reference: str, hang_seconds: float) -> None:
        self._name = f"ext.rejection.rule={reference}"
        self._function = load_function(reference, "ext.rejection.rule", "rewards", "transcripts")
        self._runner = Runner(self._name, hang_seconds)

    def scores(self, rewards: Floats, transcripts: Sequence[Transcript], groups: Sequence[str]) -> Floats:
        """For each episode, its group's score. A call that gives no number raises `RuntimeError`."""
        scores = np.zeros(len(groups))
        for rows in members(groups).values():
            scores[rows] = self._score(rewards[rows], [transcripts[row].model_copy(deep=True) for row in rows])
        return scores

    def _score(self, rewards: Floats, group: list[Transcript]) -> float:
        place = f"{self._name}, on {group[0].task} instance {group[0].instance!r},"
        try:
            score = run_blocking(self._runner.call(partial(self._function, rewards, group)))
        except Exception as error:
            raise RuntimeError(f"{place} gave no score: {type(error).__name__}: {error}") from error
        if not isinstance(score, Real | np.bool_) or math.isnan(score):
            raise RuntimeError(f"{place} gave {score!r}. It must give one number for the group.")
        return float(score)
