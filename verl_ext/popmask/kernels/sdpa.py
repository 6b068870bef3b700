"""The portable kernel: one call of torch's public attention for each chain, over the gathered keys of its path."""

from typing import Any

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from verl_ext.popmask.plan import Plan

#: Where torch needs a mask written out, it gets this many queries at a time.
QUERY_BLOCK = 1024


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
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
        for output in _causal(*(tensor.transpose(0, 1)[None] for tensor in part), sinks=sinks, window=window, **options)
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


def _causal(
    *tensors: torch.Tensor, sinks: torch.Tensor | None, window: int | None, **options: Any
) -> list[torch.Tensor]:
    """Causal attention, in blocks, for queries that belong to the last keys."""
    query, key, value = tensors
    stop, reach = key.shape[2] - query.shape[2], min(window or key.shape[2], key.shape[2])
    is_plain = sinks is None and reach == key.shape[2]
    if stop == 0 and is_plain:
        return [scaled_dot_product_attention(query, key, value, is_causal=True, **options)]
    outputs = []
    for block in query.split(QUERY_BLOCK, dim=2):
        start, stop = stop, stop + block.shape[2]
        first = max(0, start - reach + 1)
        keys, values = key[:, :, first:stop], value[:, :, first:stop]
        mask: torch.Tensor
        if is_plain:
            mask = causal_lower_right(stop - start, stop)
        else:
            depths = torch.arange(first, stop, device=query.device)
            distance = depths[start - first :, None] - depths
            mask = (distance >= 0) & (distance < reach)
        if sinks is not None:  # one more key and value of 0, whose score the mask gives
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
            scores = mask.to(query).log().expand(len(sinks), -1, -1), sinks[:, None, None].expand(-1, len(mask), 1)
            mask = torch.cat(scores, dim=2).to(query)[None]
        outputs.append(scaled_dot_product_attention(block, keys, values, mask, **options))
    return outputs
