"""Computing the last layer only for the tokens whose outputs are read. The others still give their keys and values."""

from typing import Any

import torch

#: Families whose layers have these parts, each of which takes and gives one tensor and treats every token by itself.
FAMILIES = frozenset(
    {"llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma3_text"}
    | {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
)
_PARTS = ("self_attn.q_proj", "self_attn.o_proj", "mlp")


def narrow_last_layer(decoder: Any) -> None:
    """Make a guarded model's last layer skip the tokens that its plan does not pick. Their outputs mean nothing."""
    if decoder.config.model_type not in FAMILIES:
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
