"""The norm of the policy gradient over an evaluation's rollouts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from lm_eval.api.model import LM
from tqdm import tqdm

from ragen_tasks.harness.backends.base import from_all_ranks


class Sample(NamedTuple):
    """One call, and its episode's advantage."""

    prompt_ids: list[int]
    reply_ids: list[int]
    advantage: float


def grad_norm(lm: LM, samples: Sequence[Sample], temperature: float) -> float:
    """|| (1 / N) sum_i A_i sum_t grad log pi(token t of sample i) ||, for the N sampled tokens of all ranks.

    pi is the model at the temperature of sampling. This is the gradient of GRPO's loss at its first update, with no KL
    term, entropy bonus or clipping. The weights are left as they were.
    """
    weights = [weight for weight in lm.model.parameters() if weight.is_floating_point()]
    frozen = [weight for weight in weights if not weight.requires_grad]
    totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]  # half precision would lose terms
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        for sample in tqdm([s for s in samples if s.advantage], "Policy gradient", disable=lm.rank != 0):
            with torch.enable_grad():
                terms = torch.autograd.grad(_logprob(lm, sample, temperature), weights, allow_unused=True)
            for total, term in zip(totals, terms, strict=True):
                if term is not None:
                    total.add_(term, alpha=sample.advantage)
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
    if lm.world_size > 1:
        for total in totals:
            torch.distributed.all_reduce(total)
    tokens = sum(from_all_ranks(lm, sum(len(sample.reply_ids) for sample in samples)))
    return sum(float(total.square().sum()) for total in totals) ** 0.5 / max(tokens, 1)


def _logprob(lm: LM, sample: Sample, temperature: float) -> torch.Tensor:
    ids, count = torch.tensor([sample.prompt_ids + sample.reply_ids], device=lm.device), len(sample.reply_ids)
    logits = lm.model(ids[:, :-1], use_cache=False, logits_to_keep=count).logits[0, -count:].float()
    labels = ids[0, -count:].to(logits.device)
    return -torch.nn.functional.cross_entropy(logits / (temperature or 1), labels, reduction="sum")
