"""From verl's advantages and ours to the ones that the update gets, token by token."""

from collections.abc import Mapping

import torch
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from verl_ext.advantages import Floats, bi_level_gae, on_tokens, whitened
from verl_ext.config.derived import has_own_grpo
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.batches import read_tensors, write_tensors
from verl_ext.trainer.selection import Advantage

Row = Mapping[str, Floats]  # verl's fields, each with one entry for every token after the first prompt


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
            row, mask = rows[key], sampled[key]
            kl_penalties = row.get("token_level_rewards", row["rm_scores"]) - row["rm_scores"]
            values = row["values"][mask]
            raw[key] = bi_level_gae(own.turn_rewards, own.reply_tokens, kl_penalties[mask], values, *discounts)
            returns[key][mask] = raw[key] + values
        for key, standard in zip(raw, whitened(list(raw.values())), strict=True):
            outcome[key][sampled[key]] = standard
    credit = {key: on_tokens(own.credit, own.reply_tokens, sampled[key]) for key, own in kept.items()}
    return {"advantages": [outcome[key] + credit.get(key, 0) for key in rows], "returns": list(returns.values())}
