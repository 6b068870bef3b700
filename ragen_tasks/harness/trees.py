"""Scoring many continuations of a prompt in one pass of a transformers model, as a tree under an attention mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ragen_tasks.collapse import Floats, Ids, in_parts

_TOKENS_A_PASS = 2048  # of continuations


@torch.no_grad()
def cross_log_probs(model: Any, prompts: Sequence[Ids], continuations: Sequence[Ids], temperature: float) -> Floats:
    """The log-probability of each continuation (rows) after each prompt (columns).

    A model that the mask does not serve, such as one with a sliding window or recurrent layers, gets a pass for each.
    """
    is_exact = _is_mask_exact(model, max(prompts, key=len), max(continuations, key=len))
    parts = in_parts(continuations, _TOKENS_A_PASS if is_exact else 0)
    columns = []
    for prompt in tqdm(prompts, "Collapse metric", delay=5):
        columns.append([float(own.sum()) for part in parts for own in _log_probs(model, prompt, part, temperature)])
    return np.array(columns).T


def _is_mask_exact(model: Any, prompt: Ids, continuation: Ids) -> bool:
    if model.config._attn_implementation not in ("sdpa", "eager"):  # the others take no mask of ours
        return False
    try:
        packed = _log_probs(model, prompt, [continuation[::-1], continuation], 1.0)[1]
    except (RuntimeError, TypeError, ValueError):  # as for ALiBi, which is made from a mask of two dimensions
        return False
    gaps = (packed - _log_probs(model, prompt, [continuation], 1.0)[0]).abs()
    return bool(gaps.max() < 1e-3 if model.dtype.itemsize >= 4 else gaps.mean() < 0.05)


def _log_probs(model: Any, prompt: Ids, continuations: Sequence[Ids], temperature: float) -> list[torch.Tensor]:
    """For each continuation, those of its tokens. A branch starts with the prompt's last token, which predicts it."""
    trunk, branches = len(prompt) - 1, [(prompt[-1], *ids[:-1]) for ids in continuations]
    ids = torch.tensor([[*prompt[:-1], *(token for branch in branches for token in branch)]], device=model.device)
    tree = {}
    if len(branches) > 1:
        lengths = torch.tensor([trunk, *map(len, branches)])
        branch_of = torch.arange(len(lengths)).repeat_interleave(lengths)
        sees = ((branch_of[:, None] == branch_of) | (branch_of == 0)).tril()
        mask = torch.zeros(sees.shape, dtype=model.dtype).masked_fill(~sees, torch.finfo(model.dtype).min)
        depths = sees.sum(dim=1) - 1
        tree = {"attention_mask": mask[None, None].to(model.device), "position_ids": depths[None].to(model.device)}
    count = ids.shape[1] - trunk
    logits = model(ids, use_cache=False, logits_to_keep=count, **tree).logits[0, -count:].float() / temperature
    labels = torch.tensor([token for own in continuations for token in own], device=logits.device)
    log_probs = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return list(log_probs.split([len(own) for own in continuations]))
