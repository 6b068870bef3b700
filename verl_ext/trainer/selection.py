"""What is settled from all of a step's episodes, before any is dropped: their advantages, and which are kept."""

import logging
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from verl_ext import advantages, rejection
from verl_ext.advantages import Floats
from verl_ext.config.derived import has_critic
from verl_ext.config.schema import ExtSettings, RejectionSettings
from verl_ext.rewards.scorer import total_reward
from verl_ext.trainer.record import EpisodeRecord

logger = logging.getLogger(__name__)


class Advantage(NamedTuple):
    """The two parts of an episode's advantage."""

    outcome: float  # GRPO's
    credit: Floats  # for each action
    reply_tokens: Sequence[int]
    turn_rewards: Sequence[float]


class Selector:
    """Applies `ext.rewards` and `ext.rejection` to a step's episodes. Sizes count instances, as verl's do."""

    def __init__(self, config: DictConfig, ext: ExtSettings) -> None:
        parts = config.actor_rollout_ref
        self._rewards, self._rollouts = ext.rewards, parts.rollout.n
        self._by_std = config.algorithm.norm_adv_by_std_in_grpo
        self.rejection: RejectionSettings = ext.rejection
        # verl pads a batch to whole mini-batches, which would eat the saving, so whole ones are kept.
        self.mini_batch = parts.actor.ppo_mini_batch_size
        if has_critic(config):
            self.mini_batch = int(np.lcm(self.mini_batch, config.critic.ppo_mini_batch_size))
        # Ranking groups of one would be ranking by reward, which drops the negative examples.
        self.rejects = self.rejection.rule != "none" and self._rollouts > 1
        self.quota = rejection.whole_batches(self.rejection.keep * config.data.train_batch_size, self.mini_batch)

    def select(self, episodes: Mapping[str, EpisodeRecord]) -> tuple[dict[str, Advantage], dict[str, float]]:
        """The advantages of the episodes to train on, by their keys, and the step's metrics."""
        keys = sorted(episodes, key=lambda key: (episodes[key].group, episodes[key].sample))
        records = [episodes[key] for key in keys]
        groups = [record.group for record in records]
        tasks = [record.transcript.task for record in records]
        outcomes = [record.transcript.score for record in records]
        rewards = [record.process_rewards for record in records]
        reply_tokens = [record.reply_tokens for record in records]
        weights, limit = self._rewards.weights, self._rewards.limit
        outcome = advantages.outcome_advantages(outcomes, groups, self._by_std)
        credit = advantages.process_credit(rewards, list(map(len, reply_tokens)), groups, weights, limit)
        totals = np.array([total_reward(*own, weights, limit) for own in zip(outcomes, rewards, strict=True)])
        information = rejection.information(outcomes, [own.any() for own in credit], groups)
        if self._rollouts > 1 and not information.any():
            logger.warning(
                "This batch has nothing to learn from: no instance's rollouts differ in reward (mean outcome %.3g). "
                "If that goes on, the instances are too hard or too easy for the model, or the temperature is too low. "
                "A model whose replies are malformed needs `verl-ext warmup` first.",
                fmean(outcomes),
            )
        mixed = len(set(tasks)) > 1
        # Tasks pay on scales of their own, and the one with the largest would take every place.
        kept = self._keep(advantages.outcome_advantages(totals, tasks) if mixed else totals, information, groups)

        metrics = {
            "kept_fraction": kept.mean(),
            "kept_token_fraction": np.average(kept, weights=[record.packed_tokens for record in records]),
            "reward_before_rejection": totals.mean(),
            "reward_after_rejection": totals[kept].mean(),
            "outcome_spread_fraction": (information == 2).mean(),
        }
        if mixed:
            metrics |= {f"{task}/kept_fraction": kept[rows].mean() for task, rows in advantages.members(tasks).items()}
        by_action = [(base + own) * tokens for base, own, tokens in zip(outcome, credit, reply_tokens, strict=True)]
        for name, sign in {"positive": 1, "negative": -1}.items():
            mass = np.array([(sign * own).clip(min=0).sum() for own in by_action])
            if mass.any():
                metrics[f"{name}_advantage_kept"] = np.average(kept, weights=mass)
        for kind in weights:
            if earned := [value for own in rewards for value in own.get(kind, ()) if value is not None]:
                metrics[f"reward/{kind}"] = fmean(earned)
        chosen = {
            keys[i]: Advantage(outcome[i], credit[i], reply_tokens[i], records[i].turn_rewards)
            for i in np.flatnonzero(kept)
        }
        return chosen, {f"ext/{name}": float(value) for name, value in metrics.items()}

    def _keep(self, totals: Floats, information: NDArray[np.int_], groups: Sequence[str]) -> NDArray[np.bool_]:
        rule, count = self.rejection.rule, self.quota
        if not self.rejects:
            return np.ones(len(groups), dtype=bool)
        if rule == "paper":
            return rejection.best_episodes(rejection.trajectory_score(totals, groups), groups, count * self._rollouts)
        if rule == "upper_bound":
            bounds = rejection.upper_bound(totals, groups, self.rejection.k)
            return rejection.best_groups([information, bounds], groups, count)
        spreads = rejection.spread(totals, groups)
        if rule == "top_p":
            count = rejection.top_p_count(spreads, groups, self.rejection.top_p)
        return rejection.best_groups([spreads], groups, rejection.whole_batches(count, self.mini_batch))
