"""The CPU's kernel: flash attention for one block of consecutive queries at a time, over the keys that it can see.

Those are the block's own tokens and the ancestors of its first. Long chains are cut, since the CPU's flash kernel
computes all that a mask hides, and short ones are joined, since each call has a cost. The backward pass gathers the
keys again, so memory is linear in the row's length.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from verl_ext.popmask.plan import Plan

#: The most queries in a block.
BLOCK = 160


class Block(NamedTuple):
    queries: slice
    keys: torch.Tensor
    last_columns: torch.Tensor  # of the additive mask; every query sees the keys before these

    def inputs(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        return _heads_first(query[self.queries], key.index_select(0, self.keys), value.index_select(0, self.keys))

    def mask(self) -> torch.Tensor:
        return pad(self.last_columns, (len(self.keys) - self.last_columns.shape[1], 0))


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, window: int | None, scale: float | None
) -> torch.Tensor:
    return _Attention.apply(query, key, value, plan.once(_blocks, window, query.dtype), scale)


class _Attention(torch.autograd.Function):
    """Calls the two operators behind SDPA, which itself would keep every block's keys and mask until the backward."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: list[Block], scale: float | None
    ) -> torch.Tensor:
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        for block in blocks:
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *block.inputs(query, key, value), attn_mask=block.mask(), scale=scale
            )
            output[block.queries], log_sums[block.queries] = _tokens_first(*results)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        d_query = query.new_empty(query.shape)
        d_key, d_value = log_sums.new_zeros(key.shape), log_sums.new_zeros(value.shape)
        for block in ctx.blocks:
            d_out, out, log_sum = _heads_first(d_output[block.queries], output[block.queries], log_sums[block.queries])
            gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                d_out,
                *block.inputs(query, key, value),
                out,
                log_sum,
                0.0,
                False,
                attn_mask=block.mask(),
                scale=ctx.scale,
            )
            d_query[block.queries], d_keys, d_values = _tokens_first(*gradients)
            d_key.index_add_(0, block.keys, d_keys.to(d_key))
            d_value.index_add_(0, block.keys, d_values.to(d_value))
        return d_query, d_key.to(key), d_value.to(value), None, None


def _heads_first(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _tokens_first(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor[0].transpose(0, 1) for tensor in tensors]


def _blocks(plan: Plan, window: int | None, dtype: torch.dtype) -> list[Block]:
    blocks = []
    for ancestors, start, stop in _spans(plan):
        if window is None:  # spares the mask of the ancestors that outlast the block
            seen_by_all, ancestors = np.split(ancestors, [np.count_nonzero(plan.ends[ancestors] >= stop)])
        else:
            seen_by_all = ancestors[:0]
        queries = np.arange(start, stop)
        keys = np.concatenate([ancestors, queries])
        sees = (keys <= queries[:, None]) & (queries[:, None] < plan.ends[keys])
        if window is not None:
            sees &= plan.depths[queries, None] - plan.depths[keys] < window
            keys, sees = keys[sees.any(0)], sees[:, sees.any(0)]
        mask = torch.from_numpy(np.where(sees, np.float32(0), np.float32(-np.inf))).to(dtype).contiguous()
        blocks.append(Block(slice(start, stop), torch.from_numpy(np.concatenate([seen_by_all, keys])), mask))
    return blocks


def _spans(plan: Plan) -> Iterator[tuple[np.ndarray, int, int]]:
    """The ancestors, start and stop of each block."""
    ancestors, start = np.arange(0), 0
    for chain in plan.chains:
        length = chain.stop - chain.start
        step = ceil(length / ceil(length / BLOCK))  # the chain in the fewest equal pieces
        for piece in range(chain.start, chain.stop, step):
            if min(piece + step, chain.stop) - start > BLOCK:
                yield ancestors, start, piece
                ancestors, start = chain.path[: plan.depths[piece]], piece
    yield ancestors, start, len(plan.depths)
