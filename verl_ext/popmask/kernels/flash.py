"""What the two flash kernels share: their place in autograd, and attention sinks.

A sink is one more key, with a learnt score and a value of 0. So it adds to a query's log-sum and shrinks its output.
Given both as they then are, a flash kernel's backward pass yields the gradients of the real keys.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Flash(Protocol):
    """One layer's attention under a plan. Log-sums have the shape (tokens, heads), and at least 32 bits."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        """The output and the log-sums."""

    def backward(
        self, d_output: Tensor, inputs: list[Tensor], output: Tensor, log_sums: Tensor, scale: float | None
    ) -> list[Tensor]:
        """The gradients of the query, key and value."""


class Attention(torch.autograd.Function):
    """Keeps no gathered keys for the backward pass, so memory is linear in the tokens of a pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, flash: Flash, scale: float | None
    ) -> Tensor:
        output, log_sums = flash.forward(query, key, value, scale)
        if sinks is not None:
            output *= (log_sums - sinks).sigmoid()[..., None]
            log_sums = torch.logaddexp(log_sums, sinks.to(log_sums))
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        ctx.flash, ctx.scale = flash, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sinks, output, log_sums = ctx.saved_tensors
        gradients = ctx.flash.backward(d_output, inputs, output, log_sums, ctx.scale)
        d_sinks = None
        if sinks is not None:
            d_sinks = -((sinks - log_sums).exp() * (d_output.to(log_sums) * output).sum(2)).sum(0).to(sinks)
        return *(gradient.to(output.dtype) for gradient in gradients), d_sinks, None, None
