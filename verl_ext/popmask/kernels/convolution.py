"""A short causal convolution on a tree, in which each token reads its ancestors.

Inputs have the shape (tokens, channels), and the weight (channels, taps).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, embedding, silu

from verl_ext.popmask.plan import Plan

#: A causal convolution over one sequence. It takes the inputs, the weight, the bias, and whether SiLU follows.
Convolution = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]


def on_tree(
    convolve: Convolution, inputs: Tensor, weight: Tensor, bias: Tensor | None, activates: bool, plan: Plan
) -> Tensor:
    """Convolve the row as it stands, which is right but for each chain's first tokens, and compute those again."""
    output = convolve(inputs, weight, bias, activates)
    if len(plan.chains) == 1:
        return output
    heads, windows, is_token = plan.once(_windows, weight.shape[1])
    taps = embedding(windows, inputs, sparse=True).float() * is_token[..., None]  # a dense gradient would be all but 0
    mended = (taps * weight.T).sum(1) + (0 if bias is None else bias)
    return _Overwrite.apply(output, heads, (silu(mended) if activates else mended).to(output))


class _Overwrite(torch.autograd.Function):
    """`index_copy` with no copy. `index_copy_` would not do: the output is a view, which autograd copies or refuses."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, heads: Tensor, values: Tensor) -> Tensor:
        ctx.heads = heads
        return output.detach().index_copy_(0, heads, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        return gradient.index_fill(0, ctx.heads, 0), None, gradient.index_select(0, ctx.heads)


def by_torch(inputs: Tensor, weight: Tensor, bias: Tensor | None, activates: bool) -> Tensor:
    # As an image with its channels last, which the tokens already are. `conv1d` would transpose them twice.
    channels, taps = weight.shape
    image = torch.cat([inputs.new_zeros(taps - 1, channels), inputs])[None, None].permute(0, 3, 1, 2)
    output = conv2d(image, weight[:, None, None], bias, groups=channels).permute(0, 2, 3, 1).flatten(0, 2)
    return silu(output) if activates else output


def by_fla(inputs: Tensor, weight: Tensor, bias: Tensor | None, activates: bool) -> Tensor:
    try:
        from fla.modules.causal_conv1d import causal_conv1d
    except ImportError:  # FLA 0.5, which verl's own extras pin
        from fla.modules.convolution import causal_conv1d

    return causal_conv1d(inputs[None], weight, bias, activation="silu" if activates else None)[0].squeeze(0)


def _windows(plan: Plan, taps: int) -> list[Tensor]:
    """The tokens whose windows reach past their chain's start, those windows, and which entries are past no root."""
    heads = np.concatenate([np.arange(chain.start, chain.stop)[: taps - 1] for chain in plan.chains])
    columns = [heads]
    for _ in range(taps - 1):
        columns.insert(0, np.where(columns[0] < 0, -1, plan.parents[columns[0]]))
    windows = np.stack(columns, axis=1)
    return [torch.from_numpy(array).to(plan.device) for array in (heads, windows.clip(0), windows >= 0)]
