"""Making a model follow the tree in all of its layers, or raise an error."""

from typing import Any

import torch
from transformers import Cache

from verl_ext.popmask import recurrent
from verl_ext.popmask.attention import ATTENTION, NO_CACHE
from verl_ext.popmask.families import decoder_of, operations, unsupported_reason
from verl_ext.popmask.last_layer import narrow_last_layer
from verl_ext.popmask.plan import Plan


def guard(model: Any) -> None:
    """Make every layer of every forward pass follow the tree that `position_ids` describe, or raise an error.

    A stock layer accepts a packed sequence and returns wrong values. A guarded model also works out its chains once a
    forward pass, in place of once a layer.
    """
    name, decoder = type(model).__name__, decoder_of(model)
    text = decoder.config
    if reason := unsupported_reason(model.config):
        raise ValueError(f"The pop mask cannot serve {name}: {reason}.")
    if text._attn_implementation != ATTENTION:
        raise ValueError(f'Load the model with attn_implementation="{ATTENTION}".')
    for part in set(model.modules()) - set(decoder.modules()):
        if (config := getattr(part, "config", model.config)) is not model.config and type(config) is not type(text):
            config._attn_implementation = "sdpa"  # images and sounds have no tree
    expected = operations(text)

    def add_plan(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if any(isinstance(value, Cache) for value in kwargs.values()):
            raise ValueError(NO_CACHE)
        if kwargs.get("position_ids") is None:
            raise ValueError("Pass the sequence's position_ids: they are what tells the attention about pops.")
        tokens = next(t for t in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None)
        mask = kwargs.get("attention_mask")
        padding = mask["full_attention"] if isinstance(mask, dict) else mask  # as a vision wrapper hands it on
        return args, {**kwargs, "use_cache": False, "pop_mask_plan": Plan(kwargs["position_ids"], len(tokens), padding)}

    def check_uses(_: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        uses = kwargs["pop_mask_plan"].uses
        for operation in expected - uses:
            raise RuntimeError(
                f"Only {uses[operation]} of {name}'s {expected[operation]} layers used the pop mask's {operation}, so "
                "the others saw popped tokens. Other code has replaced it, or this version of transformers calls it in "
                "another way."
            )

    # On the decoder, because PEFT calls the outer model's `forward` directly, which skips hooks.
    decoder.register_forward_pre_hook(add_plan, with_kwargs=True)
    decoder.register_forward_hook(check_uses, with_kwargs=True)
    if text.model_type in recurrent.FAMILIES:
        recurrent.follow_tree(decoder)
    narrow_last_layer(decoder)
