"""The `pop_mask` attention function, which reads the mask from the positions and hands it to a kernel."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from verl_ext.popmask.kernels import sdpa
from verl_ext.popmask.kernels.choice import kernel_for
from verl_ext.popmask.plan import Plan

ATTENTION = "pop_mask"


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
        plan = Plan(kwargs["position_ids"], len(query), attention_mask)
    plan.uses += 1
    if kwargs.get("pop_mask_last"):
        plan = plan.of_last_layer
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    if torch.is_autocast_enabled(q.device.type):  # a norm can leave queries in fp32, and only SDPA casts by itself
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    if window is not None and window > plan.depths.max():
        window = None
    if dropout or (len(plan.chains) == 1 and window is None):  # the second is one call of stock attention
        output = sdpa.attend(q, k, v, plan, window, scaling, dropout)
    else:
        output = kernel_for(q, k, v, window is not None)(q, k, v, plan, window, scaling)
    return output.unflatten(0, (len(query), -1)).contiguous(), None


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
