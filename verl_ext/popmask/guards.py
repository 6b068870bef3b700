"""Keeping depth positions away from layers that would misread them."""

from typing import Any

import torch

from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.plan import Plan


def unsupported_reason(config: Any) -> str | None:
    """Why no mask can make a packed row exact for a model, as far as its config tells."""
    config = config.get_text_config()
    if other_layers := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(other_layers))}"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return f"its {parameters['rope_type']} RoPE depends on the length of the row"
    if getattr(config, "attn_logit_softcapping", None):
        return "it soft-caps its attention scores"
    return None


def guard(model: Any) -> None:
    """Make a model raise an error unless every layer of every forward pass uses pop_mask attention.

    A stock attention function accepts a packed row and returns wrong values. A guarded model also works out its
    chains once a forward pass, in place of once a layer.
    """
    if reason := unsupported_reason(model.config):
        raise ValueError(f"The pop mask cannot serve {type(model).__name__}: {reason}.")
    if model.config._attn_implementation != ATTENTION:
        raise ValueError(f'Load the model with attn_implementation="{ATTENTION}".')
    layers = model.config.get_text_config().num_hidden_layers

    def add_plan(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if kwargs.get("position_ids") is None:
            raise ValueError("Pass the row's position_ids: they are what tells the attention about pops.")
        return args, {**kwargs, "pop_mask_plan": Plan(kwargs["position_ids"], kwargs.get("attention_mask"))}

    def check_uses(_: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if (uses := kwargs["pop_mask_plan"].uses) < layers:
            raise RuntimeError(
                f"Only {uses} of {type(model).__name__}'s {layers} layers used pop_mask attention, so the others saw "
                "popped tokens. Its attention was replaced, or does not go through transformers' AttentionInterface."
            )

    # On the decoder, because PEFT calls the outer model's `forward` directly, which skips hooks.
    model.base_model.register_forward_pre_hook(add_plan, with_kwargs=True)
    model.base_model.register_forward_hook(check_uses, with_kwargs=True)
