"""Choosing a kernel, and trying it against the portable one before its first use."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from verl_ext.popmask.kernels import blocks, convolution, delta, sdpa, varlen
from verl_ext.popmask.plan import Plan

KERNEL_VARIABLE = "VERL_EXT_POP_MASK_KERNEL"
KERNELS = {"blocks": blocks, "sdpa": sdpa, "varlen": varlen}

#: Takes the query, key, value, any sinks, the plan, any window and the scale.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, Plan, int | None, float | None], Tensor]
#: Takes a list of tensors and a plan.
Operation = Callable[[Sequence[Tensor], Plan], Tensor]

#: The trial's chains, as (first depth, length): nested pops, a single token, a second tree, and several blocks' worth.
_TRIAL = ((0, 270), (261, 20), (270, 1), (3, 70), (0, 9), (4, 11))
_TOKENS = sum(length for _, length in _TRIAL)
#: FLA tunes each kernel for good on its first input, so its trial is stretched to the size of a real pass.
FLA_STRETCH = 20
_WIDEST_FLASH_HEAD = 256

_failed: set[str] = set()


def failed_kernels() -> frozenset[str]:
    """The kernels that have failed their check in this process, and given way to the portable one."""
    return frozenset(_failed)


def attention_for(query: Tensor, key: Tensor, value: Tensor, windowed: bool) -> Kernel:
    name = os.environ.get(KERNEL_VARIABLE) or "auto"
    if name == "auto":
        if query.shape[2] != value.shape[2]:
            name = "sdpa"
        elif query.is_cpu:
            name = "blocks"
        else:
            name = "varlen" if _is_half_on_gpu(query) and query.shape[2] <= _WIDEST_FLASH_HEAD else "sdpa"
    if name not in KERNELS:
        raise ValueError(f"{KERNEL_VARIABLE} is {name!r}. Use auto, {', '.join(KERNELS)}.")
    shapes = query.shape[1:], key.shape[1:], value.shape[1:]
    is_sound = name == "sdpa" or _attention_is_sound(name, query.device, query.dtype, shapes, windowed)
    return KERNELS[name if is_sound else "sdpa"].attend


def delta_rule_for(portable: delta.Rule, inputs: Sequence[Tensor], normalizes: bool) -> Operation:
    """`portable` is the model's own rule in torch. If it `normalizes`, queries and keys get a length of 1."""
    value = inputs[2]
    shapes = tuple(tensor.shape[1:] for tensor in inputs)
    if _has_fla(value) and _fla_rule_is_sound(portable, value.device, value.dtype, shapes):
        return partial(_fla_rule, normalizes)
    return partial(delta.piece_by_piece, partial(portable, use_qk_l2norm_in_kernel=normalizes))


def convolution_for(inputs: Tensor, weight: Tensor) -> convolution.Convolution:
    is_fast = _has_fla(inputs) and _fla_convolution_is_sound(inputs.device, inputs.dtype, weight.shape)
    return convolution.by_fla if is_fast else convolution.by_torch


def _is_half_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype in (torch.bfloat16, torch.float16)


def _has_fla(tensor: Tensor) -> bool:
    return _is_half_on_gpu(tensor) and find_spec("fla") is not None


def _fla_rule(normalizes: bool, inputs: Sequence[Tensor], plan: Plan) -> Tensor:
    rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return delta.in_two_calls(partial(rule, use_qk_l2norm_in_kernel=normalizes), inputs, plan)


@cache
def _attention_is_sound(
    name: str, device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], windowed: bool
) -> bool:
    def attend(kernel: Kernel, inputs: Sequence[Tensor], plan: Plan) -> Tensor:
        query, key, value = inputs
        return kernel(query, key, value, None, plan, 5 if windowed else None, 1.3 * query.shape[2] ** -0.5)

    operations = partial(attend, KERNELS[name].attend), partial(attend, sdpa.attend)
    return _is_sound(name, *operations, [(_TOKENS, *shape) for shape in shapes], device, dtype)


@cache
def _fla_rule_is_sound(
    portable: delta.Rule, device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...]
) -> bool:
    def run(operation: Operation, inputs: Sequence[Tensor], plan: Plan) -> Tensor:
        *vectors, decay, beta = inputs
        return operation([*vectors, decay.float().sigmoid() / -30, beta.sigmoid()], plan)

    by_torch = partial(delta.piece_by_piece, partial(portable, use_qk_l2norm_in_kernel=True))
    operations = partial(run, partial(_fla_rule, True)), partial(run, by_torch)
    return _is_sound("FLA delta rule", *operations, [(FLA_STRETCH * _TOKENS, *own) for own in shapes], device, dtype)


@cache
def _fla_convolution_is_sound(device: torch.device, dtype: torch.dtype, weight: torch.Size) -> bool:
    def run(convolve: convolution.Convolution, inputs: Sequence[Tensor], _: Plan) -> Tensor:
        return convolve(inputs[0], inputs[1], None, True)

    operations = partial(run, convolution.by_fla), partial(run, convolution.by_torch)
    return _is_sound("FLA convolution", *operations, [(FLA_STRETCH * _TOKENS, weight[0]), weight], device, dtype)


def _is_sound(
    name: str,
    kernel: Operation,
    portable: Operation,
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    try:
        error = _trial_error(kernel, portable, shapes, device, dtype)
        if error < max(4 * torch.finfo(dtype).eps, 5e-3):  # which allows for TF32
            return True
        fault = f"its values or gradients are off by {error:.1%}"
    except Exception as exception:  # an old GPU or torch, a missing compiler, a Triton that FLA refuses, and so on
        fault = f"{type(exception).__name__}: {exception}"
    _failed.add(name)
    warnings.warn(
        f"The pop mask's {name} kernel failed its check on {device} in {dtype} ({fault}). The portable kernel takes "
        "its place, and is as exact but slower.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _trial_error(
    kernel: Operation, portable: Operation, shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype
) -> float:
    """The largest difference from the portable kernel in fp32, in the output or a gradient, relative to its size."""
    # This runs inside a model's forward pass. It must hide from gradient checkpointing, and draw no random numbers.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), unseen:
        stretch = shapes[0][0] // _TOKENS
        depths = torch.cat([stretch * first + torch.arange(stretch * length) for first, length in _TRIAL])
        plan = Plan(depths[None].to(device), rows=1)

        def results(operation: Operation, precision: torch.dtype) -> list[Tensor]:
            generator = torch.Generator().manual_seed(0)

            def drawn(shape: Sequence[int]) -> Tensor:
                return torch.randn(shape, generator=generator).to(device, dtype).to(precision)

            inputs = [drawn(shape).requires_grad_() for shape in shapes]
            output = operation(inputs, plan)
            return [output, *torch.autograd.grad(output, inputs, drawn(output.shape))]

        pairs = zip(results(kernel, dtype), results(portable, torch.float32), strict=True)
        return torch.stack([(actual - exact).abs().max() / exact.abs().max() for actual, exact in pairs]).max().item()
