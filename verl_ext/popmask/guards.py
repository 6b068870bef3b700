"""Making a model follow the tree in all of its layers, or raise an error."""

from typing import Any

import torch
from transformers import Cache

from verl_ext.popmask import recurrent
from verl_ext.popmask.attention import ATTENTION, NO_CACHE
from verl_ext.popmask.families import decoder_of, operations, unsupported_reason
from verl_ext.popmask.plan import Plan

#: Families whose layers have these parts, each of which takes and gives one tensor and treats every token by itself.
NARROWED_FAMILIES = frozenset(
    {"llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma3_text"}
    | {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
)
_PARTS = ("self_attn.q_proj", "self_attn.o_proj", "mlp")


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


def narrow_last_layer(decoder: Any) -> None:
    """Make a guarded model's last layer skip the tokens that its plan does not pick. They give only keys and values."""
    if decoder.config.model_type not in NARROWED_FAMILIES:
        return
    layer = decoder.layers[decoder.config.num_hidden_layers - 1]
    if not hasattr(layer, "self_attn"):
        return
    picks, length = None, 0

    # The picks come with the attention's arguments, so a checkpointed layer has them again in the backward pass.
    def read_plan(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        nonlocal picks, length
        plan = kwargs["pop_mask_plan"]
        picks, length = plan.picks, len(plan.depths)
        return args, {**kwargs, "pop_mask_last": True}

    def gather(_: torch.nn.Module, args: Any) -> Any:
        return args if picks is None else (args[0].index_select(1, picks), *args[1:])

    def scatter(_: torch.nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        return output if picks is None else output.new_zeros(1, length, output.shape[2]).index_copy_(1, picks, output)

    layer.self_attn.register_forward_pre_hook(read_plan, with_kwargs=True)
    for part in map(layer.get_submodule, _PARTS):
        part.register_forward_pre_hook(gather)
        part.register_forward_hook(scatter)
