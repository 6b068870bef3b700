"""Keeping depth positions away from layers that would misread them."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.last_layer import narrow_last_layer
from verl_ext.popmask.plan import Plan


def unsupported_reason(config: Any) -> str | None:
    """Why no mask can make a packed row exact for a model, as far as its config and class tell."""
    text = config.get_text_config()
    if other_layers := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(other_layers))}"
    for kind, _ in _changing_ropes(text):
        return f"its {kind} RoPE depends on the length of the row"
    if getattr(text, "attn_logit_softcapping", None):
        return "it soft-caps its attention scores"
    # transformers states these only in private attributes. A model with code of its own is left to `guard`.
    if model_class := MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None):
        if model_class._is_stateful:
            return "it has recurrent layers"
        if not model_class._supports_sdpa:
            return "its attention has sinks, or other terms that scaled dot-product attention lacks"
        if not model_class._supports_attention_backend:
            return "its attention cannot be replaced through transformers' AttentionInterface"
    return None


def longest_exact_context(config: Any) -> int | None:
    """The length past which a model's RoPE changes with the input, if it does.

    Beyond it each token was sampled under frequencies of its own, so no one forward pass can match, even in replay.
    """
    return min((length for _, length in _changing_ropes(config.get_text_config())), default=None)


def stock_attention(config: Any) -> str | None:
    """The `attn_implementation` for replay. With None, transformers takes SDPA if the model allows it, else eager."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None  # SDPA drops the cap


def _changing_ropes(config: Any) -> Iterator[tuple[str, int]]:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "dynamic":
            yield "dynamic", config.max_position_embeddings
        elif parameters.get("rope_type") == "longrope":
            yield "longrope", parameters["original_max_position_embeddings"]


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
        tokens = next(t for t in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None)
        plan = Plan(kwargs["position_ids"], len(tokens), kwargs.get("attention_mask"))
        return args, {**kwargs, "pop_mask_plan": plan}

    def check_uses(_: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if (uses := kwargs["pop_mask_plan"].uses) < layers:
            raise RuntimeError(
                f"Only {uses} of {type(model).__name__}'s {layers} layers used pop_mask attention, so the others saw "
                "popped tokens. Its attention was replaced, or does not go through transformers' AttentionInterface."
            )

    # On the decoder, because PEFT calls the outer model's `forward` directly, which skips hooks.
    model.base_model.register_forward_pre_hook(add_plan, with_kwargs=True)
    model.base_model.register_forward_hook(check_uses, with_kwargs=True)
    narrow_last_layer(model)
