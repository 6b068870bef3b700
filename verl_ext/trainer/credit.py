"""From verl's advantages and ours to the ones that the update gets, token by token."""

from collections.abc import Mapping

import torch
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from verl_ext.advantages import TOLERANCE, Floats, bi_level_gae, on_tokens, whitened
from verl_ext.config.derived import has_own_grpo
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.assignment import Advantage
from verl_ext.trainer.batches import read_tensors, write_tensors

Row = Mapping[str, Floats]  # verl's fields, each with one entry for every token after the first prompt


def store_costs(batch: KVBatchMeta, kept: Mapping[str, Advantage]) -> None:
    """Add the costs that follow from an episode's group to the score that verl's estimators read."""
    costs = {key: sum(own.turn_rewards) - own.record.transcript.score for key, own in kept.items()}
    if keys := [key for key, cost in costs.items() if abs(cost) > TOLERANCE]:
        scores = [row["rm_scores"].clone() for row in read_tensors(batch.partition_id, keys, ["rm_scores"]).values()]
        for key, own in zip(keys, scores, strict=True):
            own[-1] += costs[key]
        write_tensors(batch.partition_id, keys, {"rm_scores": scores})


def store_advantages(
    batch: KVBatchMeta, kept: Mapping[str, Advantage], config: DictConfig, ext: ExtSettings
) -> KVBatchMeta:
    """Replace the advantages and returns that verl has computed for `batch` by `token_advantages`."""
    fields = ["advantages", "returns", "loss_mask"]  # rollout correction may have changed `response_mask`
    if ext.bi_level_gae:
        fields += ["values", "rm_scores"]
        if config.algorithm.use_kl_in_reward:
            fields.append("token_level_rewards")
    rows = {}
    for key, tensors in read_tensors(batch.partition_id, batch.keys, fields).items():
        rows[key] = {field: tensor.float().numpy() for field, tensor in tensors.items()}
    columns = {}
    for field, arrays in token_advantages(rows, kept, config, ext).items():
        columns[field] = [torch.from_numpy(array).float() for array in arrays]
    return write_tensors(batch.partition_id, batch.keys, columns)


def token_advantages(
    rows: Mapping[str, Row], kept: Mapping[str, Advantage], config: DictConfig, ext: ExtSettings
) -> dict[str, list[Floats]]:
    """The `advantages` and `returns` of each row, in order. A row that is not in `kept` is padding."""
    outcome, returns = ({key: row[field].copy() for key, row in rows.items()} for field in ("advantages", "returns"))
    sampled = {key: rows[key]["loss_mask"] > 0 for key in kept}
    if has_own_grpo(config):
        outcome |= {key: (sampled[key] * own.outcome).astype(float) for key, own in kept.items()}
        returns = dict(outcome)
    elif ext.bi_level_gae:
        discounts = config.algorithm.gamma, config.algorithm.lam, ext.turn_gamma
        raw = {}
        for key, own in kept.items():
            row, places = rows[key], own.record.sampled_places
            kl_penalties = (row.get("token_level_rewards", row["rm_scores"]) - row["rm_scores"])[places]
            values = row["values"][places]
            raw[key] = bi_level_gae(own.turn_rewards, own.record.reply_tokens, kl_penalties, values, *discounts)
            returns[key][places] = raw[key] + values
        for key, standard in zip(raw, whitened(list(raw.values())), strict=True):
            outcome[key][kept[key].record.sampled_places] = standard
    advantages = dict(outcome)
    for key, own in kept.items():
        layout = own.record.reply_tokens, sampled[key], own.record.sampled_places
        masked_out = on_tokens(1 - own.outcome_mask, *layout)
        advantages[key] = outcome[key] * (1 - masked_out) + on_tokens(own.credit, *layout)
    return {"advantages": list(advantages.values()), "returns": list(returns.values())}
