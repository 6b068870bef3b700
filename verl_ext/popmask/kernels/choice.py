"""Choosing a kernel, and trying it against the portable one before its first use."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch

from verl_ext.popmask.kernels import sdpa
from verl_ext.popmask.plan import Plan

KERNEL_VARIABLE = "VERL_EXT_POP_MASK_KERNEL"
KERNELS = ("blocks", "flex", "sdpa", "varlen")

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Plan, int | None, float | None], torch.Tensor]

#: The trial's chains, as (first depth, length): nested pops, a single token, a second tree, and several blocks' worth.
_TRIAL = ((0, 270), (261, 20), (270, 1), (3, 70), (0, 9), (4, 11))

_failed: set[str] = set()


def failed_kernels() -> frozenset[str]:
    """The kernels that have failed their check in this process, and given way to the portable one."""
    return frozenset(_failed)


def kernel_for(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, windowed: bool) -> Kernel:
    name = os.environ.get(KERNEL_VARIABLE) or "auto"
    if name == "auto":
        has_flash = query.is_cuda and query.dtype in (torch.bfloat16, torch.float16)
        name = "varlen" if has_flash else "blocks" if query.is_cpu and query.shape[2] == value.shape[2] else "sdpa"
    if name not in KERNELS:
        raise ValueError(f"{KERNEL_VARIABLE} is {name!r}. Use auto, {', '.join(KERNELS)}.")
    if name == "sdpa":
        return sdpa.attend
    return _tried(name, query.device, query.dtype, (query.shape[1:], key.shape[1:], value.shape[1:]), windowed)


@cache
def _tried(
    name: str, device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], windowed: bool
) -> Kernel:
    try:
        kernel = import_module(f"{__package__}.{name}").attend
        error = _trial_error(kernel, device, dtype, shapes, 5 if windowed else None)
        if error < max(4 * torch.finfo(dtype).eps, 5e-3):  # which allows for TF32
            return kernel
        fault = f"its values or gradients are off by {error:.1%}"
    except Exception as exception:  # an old GPU or torch, a missing compiler, heads too wide, and so on
        fault = f"{type(exception).__name__}: {exception}"
    _failed.add(name)
    warnings.warn(
        f"The pop mask's {name} kernel failed its check on {device} in {dtype} ({fault}). The portable kernel takes "
        f"its place, and is as exact but slower. Set {KERNEL_VARIABLE} to try another.",
        RuntimeWarning,
        stacklevel=1,
    )
    return sdpa.attend


def _trial_error(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], window: int | None
) -> float:
    """The largest difference from the portable kernel in fp32, in the output or a gradient, relative to its size."""
    # This runs inside a model's forward pass. It must hide from gradient checkpointing, and draw none of its chance.
    unseen = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), unseen:
        depths = torch.cat([torch.arange(first, first + length) for first, length in _TRIAL])
        plan, generator = Plan(depths[None].to(device), rows=1), torch.Generator().manual_seed(0)
        *inputs, d_output = (
            torch.randn(len(depths), *shape, generator=generator).to(device, dtype)
            for shape in (*shapes, (shapes[0][0], shapes[2][1]))
        )

        def results(attend: Kernel, dtype: torch.dtype) -> list[torch.Tensor]:
            query, key, value = (tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs)
            output = attend(query, key, value, plan, window, 1.3 * query.shape[2] ** -0.5)
            return [output, *torch.autograd.grad(output, (query, key, value), d_output.to(dtype))]

        pairs = zip(results(kernel, dtype), results(sdpa.attend, torch.float32), strict=True)
        return torch.stack([(actual - exact).abs().max() / exact.abs().max() for actual, exact in pairs]).max().item()
