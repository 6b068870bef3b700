"""Making short convolutions and gated DeltaNet layers follow the tree.

transformers has no interface for these layers. Up to 5.14, a layer calls its own attributes or its `nn.Conv1d`; later
it calls functions of its module. All of those are replaced here, and the guard counts that they were used. verl's
forward passes hand on no keyword arguments, so the plan comes by a context variable.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from inspect import unwrap
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from verl_ext.popmask.kernels import convolution
from verl_ext.popmask.kernels.choice import convolution_for, delta_rule_for
from verl_ext.popmask.kernels.delta import Rule
from verl_ext.popmask.plan import Plan

#: The model types whose layers of type `conv` or `linear_attention` mix tokens through these calls alone.
FAMILIES = frozenset({"lfm2", "lfm2_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"})

_plan: ContextVar[Plan | None] = ContextVar("pop_mask_plan", default=None)


def follow_tree(decoder: Any) -> None:
    """Change a guarded model's recurrent layers. Other models of its class run as before."""
    modeling = sys.modules[type(decoder).__module__]
    replacements = _replacements(modeling)
    for name, on_tree in replacements.items():
        if (stock := getattr(modeling, name, None)) and not isinstance(stock, _Switch):
            setattr(modeling, name, _Switch(stock, on_tree))
    for layer in decoder.layers:
        for module in layer.modules():
            convolutions = [part for part in module.children() if isinstance(part, torch.nn.Conv1d)]
            for part in convolutions:
                part.forward = _Switch(part.forward, partial(_conv1d, part))  # type: ignore[method-assign]
            for name in replacements.keys() & vars(module).keys():
                setattr(module, name, _Switch(getattr(module, name), replacements[name]))
            # Checkpointing repeats a layer's hooks in older versions. In newer ones its mixer gets the plan too.
            if module is layer or convolutions:
                module.register_forward_pre_hook(_enter, with_kwargs=True)
                module.register_forward_hook(_leave, always_call=True)


@cache  # so that the model's own rule is found before anything else wraps it
def _replacements(modeling: ModuleType) -> dict[str, Callable[..., Any]]:
    replacements: dict[str, Callable[..., Any]] = {"causal_conv1d_fn": _convolution}
    if portable := getattr(modeling, "torch_chunk_gated_delta_rule", None):
        rule = partial(_delta_rule, unwrap(portable))  # transformers' wrapper takes FLA's kernel even on the CPU
        replacements |= {"torch_chunk_gated_delta_rule": rule, "chunk_gated_delta_rule": rule}
    return replacements


class _Switch:
    """Calls `on_tree` inside a guarded layer, and the stock function elsewhere."""

    def __init__(self, stock: Callable[..., Any], on_tree: Callable[..., Any]) -> None:
        self.__wrapped__, self._on_tree = stock, on_tree

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = _plan.get()
        return self.__wrapped__(*args, **kwargs) if plan is None else self._on_tree(plan, *args, **kwargs)


def _enter(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    _plan.set(kwargs.get("pop_mask_plan", _plan.get()))


def _leave(*_: Any) -> None:
    _plan.set(None)


def _conv1d(module: torch.nn.Conv1d, plan: Plan, inputs: Tensor) -> Tensor:
    return _convolution(plan, inputs, module.weight.squeeze(1), module.bias)


def _convolution(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **options: Any
) -> Tensor:
    """Takes and returns (rows, channels, tokens), as `causal_conv1d_fn` does."""
    if activation not in (None, "silu", "swish") or options.get("dilation", 1) != 1:
        raise ValueError("The pop mask supports convolutions with no dilation, and with SiLU or no activation.")
    plan.uses["convolution"] += 1
    inputs = x.transpose(1, 2).flatten(0, 1)
    output = convolution.on_tree(convolution_for(inputs, weight), inputs, weight, bias, bool(activation), plan)
    return output.unflatten(0, (len(x), -1)).transpose(1, 2)


def _delta_rule(
    portable: Rule, plan: Plan, *vectors: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool, **_: Any
) -> tuple[Tensor, None]:
    """Takes the query, key and value as (rows, tokens, heads, width), as `chunk_gated_delta_rule` does."""
    plan.uses["delta rule"] += 1
    inputs = [tensor.flatten(0, 1) for tensor in (*vectors, g, beta)]
    output = delta_rule_for(portable, inputs, use_qk_l2norm_in_kernel)(inputs, plan)
    return output.unflatten(0, (len(g), -1)), None
