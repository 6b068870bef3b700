"""The `pop_mask` attention function, which reads the mask from the positions and hands it to a kernel."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from verl_ext.popmask import recurrent
from verl_ext.popmask.families import unsupported_reason
from verl_ext.popmask.kernels import sdpa
from verl_ext.popmask.kernels.choice import attention_for
from verl_ext.popmask.plan import Plan

ATTENTION = "pop_mask"
NO_CACHE = "pop_mask attention cannot use a key-value cache. To generate, use a stock attention."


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
        raise ValueError(NO_CACHE)
    has_own_mask = attention_mask is not None and attention_mask.dim() != 2
    if has_own_mask or any(kwargs.get(name) is not None for name in ("softcap", "indices", "position_bias")):
        raise ValueError("pop_mask attention does not support soft-capped scores, biases, chosen keys or other masks.")
    plan = kwargs.get("pop_mask_plan") or _unguarded_plan(module, kwargs.get("position_ids"), query, attention_mask)
    plan.uses["attention"] += 1
    if kwargs.get("pop_mask_last"):
        plan = plan.of_last_layer
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    if torch.is_autocast_enabled(q.device.type):  # a norm can leave queries in fp32, and only SDPA casts by itself
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    if window is not None and window > plan.depths.max():
        window = None
    sinks = kwargs.get("s_aux")
    # On a GPU, stock attention may take cuDNN, which builds a plan for each new length.
    if dropout or (q.is_cpu and len(plan.chains) == 1 and window is None and sinks is None):
        output = sdpa.attend(q, k, v, sinks, plan, window, scaling, dropout)
    else:
        output = attention_for(q, k, v, window is not None)(q, k, v, sinks, plan, window, scaling)
    return output.unflatten(0, (len(query), -1)).contiguous(), None


def _unguarded_plan(
    module: Any, positions: torch.Tensor | None, query: torch.Tensor, padding: torch.Tensor | None
) -> Plan:
    name = type(module).__name__
    if reason := unsupported_reason(module.config):
        raise ValueError(f"The pop mask cannot serve the model of {name}: {reason}.")
    if positions is None or module.config.model_type in recurrent.FAMILIES:
        raise ValueError(f"The model of {name} follows a tree only after `guard(model)`.")
    return Plan(positions, len(query), padding)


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
