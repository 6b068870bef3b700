"""From the records of a step's episodes to the advantages of their actions, and then of their tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transfer_queue import KVBatchMeta

from ragen_tasks.episode.memory import BACKTRACK
from ragen_tasks.errors import InputError
from verl_ext.algorithms import advantages
from verl_ext.algorithms.advantages import TOLERANCE, Floats, ProcessRewards, bi_level_gae, on_tokens, whitened
from verl_ext.algorithms.rewards.actions import backtracked
from verl_ext.algorithms.rewards.totals import process_worth, training_rewards
from verl_ext.config.view import RunConfig
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.store import read_fields, write_tensors

_BACKTRACKS = "memory/backtrack"  # no user's kind has this name
TokenFields = Mapping[str, Floats]  # verl's fields, each with one entry for every token after the first prompt


class Advantage(NamedTuple):
    """What an episode's tokens get: `outcome` * `outcome_mask[a]` + `credit[a]`, for those of action a."""

    outcome: float  # GRPO's. Under another estimator, verl's takes its place
    outcome_mask: Floats
    credit: Floats
    turn_rewards: Sequence[float]  # with the costs that only training has
    total: float  # the outcome and the process rewards as one number
    record: EpisodeRecord


class Assigner:
    """Applies `ext.rewards` and `ext.gigpo`. Settings that the estimator cannot serve raise `InputError`."""

    def __init__(self, config: RunConfig) -> None:
        self._settings, self._gigpo, self._gamma = config.ext.rewards, config.ext.gigpo, config.ext.turn_gamma
        self._by_std = config.algorithm.norm_adv_by_std_in_grpo
        # A user's function replaces the environment's rewards, and so what its moves cost.
        self._has_idle_costs = config.ext.rewards.idle_costs and not config.reward.custom_reward_function.path
        for name, is_on in {
            "ext.gigpo": config.ext.gigpo,
            "ext.rewards.scheme=paper": config.ext.rewards.scheme == "paper",
        }.items():
            if is_on and not config.has_own_grpo:
                raise InputError(
                    f"{name} is a form of GRPO. Set algorithm.adv_estimator=grpo and algorithm.use_kl_in_reward=false."
                )

    def assign(self, records: Sequence[EpisodeRecord]) -> list[Advantage]:
        """For each of all the episodes that were played, before any is rejected."""
        groups = [record.group for record in records]
        turn_rewards = self._turn_rewards(records, groups)
        scores = np.array([sum(own) for own in turn_rewards])
        scheme = self._as_in_the_paper if self._settings.scheme == "paper" else self._levelled
        outcomes, credits, totals = scheme(records, scores, groups)
        masks = [self._outcome_mask(record) for record in records]
        if self._gigpo:
            states = [record.states for record in records]
            steps = advantages.step_advantages(turn_rewards, states, groups, self._gamma, self._by_std)
            credits = [own + self._gigpo * mask * step for own, mask, step in zip(credits, masks, steps, strict=True)]
        return list(map(Advantage, outcomes, masks, credits, turn_rewards, totals, records))

    def _turn_rewards(self, records: Sequence[EpisodeRecord], groups: Sequence[str]) -> list[list[float]]:
        rewards: dict[int, list[float]] = {}
        for rows in advantages.members(groups).values():
            settled = training_rewards([records[row].transcript for row in rows], self._has_idle_costs)
            rewards.update(zip(rows, settled, strict=True))
        return [rewards[row] for row in range(len(records))]

    def _levelled(
        self, records: Sequence[EpisodeRecord], scores: Floats, groups: Sequence[str]
    ) -> tuple[Floats, list[Floats], Floats]:
        weights, limit = self._settings.weights, self._settings.limit
        lengths = [record.reply_tokens for record in records]
        worth = [process_worth(record.process_rewards, weights, limit) for record in records]
        ratings, all_weights = list(map(_backtracks_apart, records)), weights | {_BACKTRACKS: self._settings.memory}
        credits = advantages.process_credit(ratings, list(map(len, lengths)), groups, all_weights, limit)
        credits = advantages.levelled(credits, lengths, worth, groups, limit)
        return advantages.outcome_advantages(scores, groups, self._by_std), credits, scores + worth

    def _as_in_the_paper(
        self, records: Sequence[EpisodeRecord], scores: Floats, groups: Sequence[str]
    ) -> tuple[Floats, list[Floats], Floats]:
        """Its equations 3, 7 and 1. The scalar reward of its equation 8 is taken as the mean over the tokens."""
        weights, lengths = self._settings.weights, [record.reply_tokens for record in records]
        process = []
        for record in records:
            summed = np.zeros(len(record.reply_tokens))
            for kind, ratings in record.process_rewards.items():
                summed += [weights[kind] * (rating or 0.0) for rating in ratings]
            process.append(advantages.within_budget(summed, self._settings.limit))
        outcomes, credits = advantages.token_reward_advantages(scores, process, lengths, groups, self._by_std)
        means = [np.average(own, weights=tokens) for own, tokens in zip(process, lengths, strict=True)]
        return outcomes, credits, scores + means

    def _outcome_mask(self, record: EpisodeRecord) -> Floats:
        mask = np.ones(len(record.reply_tokens))
        if self._settings.mask_backtracked:
            mask[list(backtracked(record.transcript))] = 0
        return mask


def _backtracks_apart(record: EpisodeRecord) -> ProcessRewards:
    """So that a backtrack is compared with backtracks, and a summary with summaries."""
    if "memory" not in record.process_rewards:
        return record.process_rewards
    pops = list(zip(record.transcript.turns, record.process_rewards["memory"], strict=True))
    return record.process_rewards | {
        "memory": [None if turn.memory_action == BACKTRACK else rating for turn, rating in pops],
        _BACKTRACKS: [rating if turn.memory_action == BACKTRACK else None for turn, rating in pops],
    }


def store_costs(batch: KVBatchMeta, kept: Mapping[str, Advantage]) -> None:
    """Have verl's estimators read each episode's training rewards, where those are not its score."""
    costs = {key: sum(own.turn_rewards) - own.record.transcript.score for key, own in kept.items()}
    if keys := [key for key, cost in costs.items() if abs(cost) > TOLERANCE]:
        scores = [row["rm_scores"].clone() for row in read_fields(batch.partition_id, keys, ["rm_scores"]).values()]
        for key, own in zip(keys, scores, strict=True):
            own[-1] += costs[key]
        write_tensors(batch.partition_id, keys, {"rm_scores": scores})


def store_advantages(batch: KVBatchMeta, kept: Mapping[str, Advantage], config: RunConfig) -> KVBatchMeta:
    """Replace the advantages and returns that verl has computed for `batch` by `token_advantages`."""
    fields = ["advantages", "returns", "loss_mask"]  # rollout correction may have changed `response_mask`
    if config.ext.bi_level_gae:
        fields += ["values", "rm_scores"]
        if config.algorithm.use_kl_in_reward:
            fields.append("token_level_rewards")
    rows = {}
    for key, tensors in read_fields(batch.partition_id, batch.keys, fields).items():
        rows[key] = {field: tensor.float().numpy() for field, tensor in tensors.items()}
    columns = {}
    for field, arrays in token_advantages(rows, kept, config).items():
        columns[field] = [torch.from_numpy(array).float() for array in arrays]
    return write_tensors(batch.partition_id, batch.keys, columns)


def token_advantages(
    rows: Mapping[str, TokenFields], kept: Mapping[str, Advantage], config: RunConfig
) -> dict[str, list[Floats]]:
    """The `advantages` and `returns` of each row, in order. A row that is not in `kept` is padding."""
    outcome, returns = ({key: row[field].copy() for key, row in rows.items()} for field in ("advantages", "returns"))
    sampled = {key: rows[key]["loss_mask"] > 0 for key in kept}
    if config.has_own_grpo:
        outcome |= {key: (sampled[key] * own.outcome).astype(float) for key, own in kept.items()}
        returns = dict(outcome)
    elif config.ext.bi_level_gae:
        discounts = config.algorithm.gamma, config.algorithm.lam, config.ext.turn_gamma
        raw = {}
        for key, own in kept.items():
            row, places = rows[key], own.record.sampled_places
            kl_penalties = (row.get("token_level_rewards", row["rm_scores"]) - row["rm_scores"])[places]
            values = row["values"][places]
            raw[key] = bi_level_gae(own.turn_rewards, own.record.reply_tokens, kl_penalties, values, *discounts)
            returns[key][places] = raw[key] + values
        for key, standard in zip(raw, whitened(list(raw.values())), strict=True):
            outcome[key][kept[key].record.sampled_places] = standard
    combined = dict(outcome)
    for key, own in kept.items():
        layout = own.record.reply_tokens, sampled[key], own.record.sampled_places
        masked_out = on_tokens(1 - own.outcome_mask, *layout)
        combined[key] = outcome[key] * (1 - masked_out) + on_tokens(own.credit, *layout)
    return {"advantages": list(combined.values()), "returns": list(returns.values())}
