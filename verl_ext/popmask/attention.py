"""The `pop_mask` attention function: causal attention for each chain, over the keys of its path."""

from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from verl_ext.popmask.plan import Plan

ATTENTION = "pop_mask"

#: Where a kernel needs its mask written out, it gets this many queries at a time.
QUERY_BLOCK = 1024


def pop_mask_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (rows, heads, tokens, width) and returns (rows, tokens, heads, width), as transformers expects."""
    if key.shape[2] != query.shape[2]:
        raise ValueError("pop_mask attention cannot use a key-value cache. To generate, use a stock attention.")
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise ValueError("pop_mask attention does not support soft-capped scores or attention sinks.")
    plan = kwargs.get("pop_mask_plan")
    if plan is None:
        if kwargs.get("position_ids") is None:
            raise ValueError(f"{type(module).__name__} does not pass position_ids to its attention, as pop_mask needs.")
        plan = Plan(kwargs["position_ids"], attention_mask)
    plan.uses += 1
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    options = {"dropout_p": dropout, "scale": scaling, "enable_gqa": key.shape[1] != query.shape[1]}

    rows = []
    for row, (q, k, v) in enumerate(zip(query.split(1), key.split(1), value.split(1), strict=True)):
        chains = plan.rows[row if len(plan.rows) > 1 else 0]
        queries = q.split([chain.length for chain in chains], dim=2)
        outputs = [
            output
            for chain, chain_queries in zip(chains, queries, strict=True)
            for output in _attend(chain_queries, k[:, :, chain.path], v[:, :, chain.path], window, options)
        ]
        rows.append(torch.cat([output.transpose(1, 2) for output in outputs], dim=1))
    return torch.cat(rows), None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, options: dict[str, Any]
) -> list[torch.Tensor]:
    """Causal attention, in blocks, for queries that belong to the last keys."""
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


def _configured_window(module: Any) -> int | None:
    """The sliding window of a model that states it only in its mask, and not to its attention function."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)


def _padding_mask(attention_mask: torch.Tensor | None = None, **_: Any) -> torch.Tensor | None:
    """Build no mask, but pass the padding on: with no function registered, transformers would drop it unseen."""
    return attention_mask


AttentionInterface.register(ATTENTION, pop_mask_attention)
AttentionMaskInterface.register(ATTENTION, _padding_mask)
