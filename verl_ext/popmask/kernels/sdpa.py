"""The portable kernel: one call of torch's public attention for each chain, over the gathered keys of its path."""

from typing import Any

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from verl_ext.popmask.plan import Plan

#: Where torch needs a mask written out, it gets this many queries at a time.
QUERY_BLOCK = 1024


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    plan: Plan,
    window: int | None,
    scale: float | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    options = {"dropout_p": dropout, "scale": scale, "enable_gqa": key.shape[1] != query.shape[1]}
    if len(plan.chains) == 1:
        parts: Any = [(query, key, value)]
    else:
        paths = [len(chain.path) for chain in plan.chains]
        queries = query.split([chain.stop - chain.start for chain in plan.chains])
        parts = zip(queries, on_paths(key, plan).split(paths), on_paths(value, plan).split(paths), strict=True)
    outputs = [
        output.squeeze(0).transpose(0, 1)
        for part in parts
        for output in _causal(*(tensor.transpose(0, 1)[None] for tensor in part), window=window, **options)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def on_paths(tensor: torch.Tensor, plan: Plan) -> torch.Tensor:
    """The keys or values of every chain's path, one path after another."""
    if not any(plan.depths[chain.start] for chain in plan.chains):
        return tensor
    # A prompt's gradient is a sum over all chains, which half precision would round at every term.
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.requires_grad else tensor
    return wide.index_select(0, plan.once(_paths)).to(tensor.dtype)


def _paths(plan: Plan) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([chain.path for chain in plan.chains])).to(plan.device)


def _causal(*tensors: torch.Tensor, window: int | None, **options: Any) -> list[torch.Tensor]:
    """Causal attention, in blocks, for queries that belong to the last keys."""
    query, key, value = tensors
    if window is not None and window >= key.shape[2]:
        window = None
    stop = key.shape[2] - query.shape[2]
    if stop == 0 and window is None:
        return [scaled_dot_product_attention(query, key, value, is_causal=True, **options)]
    outputs = []
    for block in query.split(QUERY_BLOCK, dim=2):
        start, stop = stop, stop + block.shape[2]
        mask: torch.Tensor
        if window is None:
            first, mask = 0, causal_lower_right(stop - start, stop)
        else:
            first = max(0, start - window + 1)
            depths = torch.arange(first, stop, device=query.device)
            distance = depths[start - first :, None] - depths
            mask = (distance >= 0) & (distance < window)
        outputs.append(
            scaled_dot_product_attention(block, key[:, :, first:stop], value[:, :, first:stop], mask, **options)
        )
    return outputs
