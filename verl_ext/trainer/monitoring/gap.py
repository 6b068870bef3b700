"""How far the trainer's log-probabilities are from the sampler's."""

from collections.abc import Mapping, Sequence

import torch

from verl_ext.trainer.batches import read_tensors
from verl_ext.trainer.record import EpisodeRecord


def measure_gap(partition_id: str, records: Mapping[str, EpisodeRecord]) -> dict[str, float]:
    """The `gap_metrics` of these episodes, by their keys, once verl has stored both log-probabilities."""
    stored = read_tensors(partition_id, list(records), ["old_log_probs", "rollout_log_probs", "response_mask"])
    gaps = []
    for fields in stored.values():
        difference = fields["old_log_probs"] - fields["rollout_log_probs"]
        gaps.append(difference[fields["response_mask"].bool()].abs())
    return gap_metrics(gaps, [record.sampled_before_pop for record in records.values()])


def gap_metrics(gaps: Sequence[torch.Tensor], sampled_before_pop: Sequence[int]) -> dict[str, float]:
    """Summarise |log p_trainer - log p_sampler|, in nats. A part with no tokens is left out.

    `gaps[e][t]` belongs to the t-th sampled token of episode e. Its first `sampled_before_pop[e]` tokens saw a context
    from which nothing had been popped, so a wrong mask shows in the rest.
    """
    before = torch.cat([gap[:count] for gap, count in zip(gaps, sampled_before_pop, strict=True)])
    after = torch.cat([gap[count:] for gap, count in zip(gaps, sampled_before_pop, strict=True)])
    every = torch.cat([before, after])
    parts = {"mean": every, "mean_before_pop": before, "mean_after_pop": after}
    means = {f"ext/logprob_gap_{name}": part.mean().item() for name, part in parts.items() if len(part)}
    return {"ext/logprob_gap_max": every.max().item(), **means}
