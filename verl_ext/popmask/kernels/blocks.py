"""The CPU's kernel: flash attention for one block of consecutive queries at a time, over the keys that it can see.

Most of those are far keys: ancestors that the whole block sees. They need no mask, so the heads that share a key head
become one long run of queries, on which the CPU's flash kernel is fastest. The near keys, such as the block's own, get
a second call with a mask, and the two results are joined by their log-sums. Long chains are split, since the kernel
computes all that a mask hides, and short ones are joined, since each call has a cost.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_ext.popmask.kernels.flash import Attention
from verl_ext.popmask.plan import Plan, common_prefix

#: The most queries in a block.
BLOCK = 192

# The two operators behind SDPA, which itself gives no log-sums and would keep every block's keys until the backward.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class QueryBlock(NamedTuple):
    """Indices into the row, and the additive mask of the queries over the near keys."""

    queries: torch.Tensor
    near: torch.Tensor
    mask: torch.Tensor
    far: torch.Tensor  # a path from a root
    reused: int  # how many of the far keys the block before had too


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: Plan, window: int | None, scale: float | None
) -> Tensor:
    """The output for the queries that the plan wants, and 0 for the others."""
    return Attention.apply(query, key, value, sinks, plan.once(_Blocks, window, query.dtype), scale)


class _Blocks:
    def __init__(self, plan: Plan, window: int | None, dtype: torch.dtype) -> None:
        self._blocks = _blocks(plan, window, dtype)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        heads, key_heads = query.shape[1], key.shape[1]
        output = query.new_zeros(query.shape)
        log_sums = query.new_zeros(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        for block, near, far in _with_keys(self._blocks, key, value):
            [q] = _heads_first(block.queries, query)
            out, log_sum = _flash(q, *near, attn_mask=block.mask, scale=scale)
            if len(block.far):
                far_out, far_log_sum = _regrouped(heads, *_flash(*_regrouped(key_heads, q), *far, scale=scale))
                log_sum = torch.logaddexp(log_sum, far_log_sum)
                out = out.to(log_sum).lerp_(far_out.to(log_sum), (far_log_sum - log_sum).exp()[..., None])
            output.index_copy_(0, block.queries, _tokens_first(out).to(output))
            log_sums.index_copy_(0, block.queries, _tokens_first(log_sum))
        return output, log_sums

    def backward(
        self, d_output: Tensor, inputs: list[Tensor], output: Tensor, log_sums: Tensor, scale: float | None
    ) -> list[Tensor]:
        # In bf16 the CPU's backward kernel takes three to ten times as long.
        query, key, value, output, d_output = (tensor.to(log_sums) for tensor in (*inputs, output, d_output))
        heads, key_heads = query.shape[1], key.shape[1]
        totals = [log_sums.new_zeros(tensor.shape) for tensor in inputs]
        for block, near, far in _with_keys(self._blocks, key, value):
            # Given the joint output and log-sum, each call yields its own keys' share of the gradients.
            own = _heads_first(block.queries, d_output, query, output, log_sums)
            calls: list[tuple[Any, ...]] = [(block.near, own, near, block.mask.to(log_sums))]
            if len(block.far):
                calls.append((block.far, _regrouped(key_heads, *own), far, None))
            for keys, (d_out, q, out, log_sum), (k, v), mask in calls:
                d_q, d_k, d_v = _flash_backward(d_out, q, k, v, out, log_sum, 0, False, attn_mask=mask, scale=scale)
                shares = zip(totals, (block.queries, keys, keys), (*_regrouped(heads, d_q), d_k, d_v), strict=True)
                for total, tokens, share in shares:
                    total.index_add_(0, tokens, _tokens_first(share))
        return totals


def _with_keys(
    blocks: list[QueryBlock], key: torch.Tensor, value: torch.Tensor
) -> Iterator[tuple[QueryBlock, list[torch.Tensor], list[torch.Tensor]]]:
    """Each block with its near and its far keys and values. A path is gathered once for the blocks that share it."""
    deepest = max(len(block.far) for block in blocks)
    paths = [tensor.new_empty(1, tensor.shape[1], deepest, tensor.shape[2]) for tensor in (key, value)]
    for block in blocks:
        for path, added in zip(paths, _heads_first(block.far[block.reused :], key, value), strict=True):
            path[:, :, block.reused : len(block.far)] = added
        yield block, _heads_first(block.near, key, value), [path[:, :, : len(block.far)] for path in paths]


def _heads_first(tokens: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """These tokens of each tensor, as (1, heads, tokens, ...)."""
    return [tensor.index_select(0, tokens).transpose(0, 1)[None] for tensor in tensors]


def _tokens_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[0].transpose(0, 1)


def _regrouped(heads: int, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """With neighbouring heads laid end to end, so that there are `heads` of them, or parted again."""
    return [tensor.reshape(1, heads, -1, *tensor.shape[3:]) for tensor in tensors]


def _blocks(plan: Plan, window: int | None, dtype: torch.dtype) -> list[QueryBlock]:
    blocks, previous = [], np.arange(0)
    for ancestors, start, stop in _spans(plan):
        queries = start + np.flatnonzero(plan.wanted[start:stop])
        if not len(queries):
            continue
        keys = np.concatenate([ancestors, np.arange(start, queries[-1] + 1)])
        far, near = np.split(keys, [0 if window else np.count_nonzero(plan.ends[ancestors] > queries[-1])])
        sees = (near <= queries[:, None]) & (queries[:, None] < plan.ends[near])
        if window is not None:
            sees &= plan.depths[queries, None] - plan.depths[near] < window
        near, sees = near[sees.any(0)], sees[:, sees.any(0)]
        mask = torch.from_numpy(np.where(sees, np.float32(0), np.float32(-np.inf))).to(dtype).contiguous()
        reused, previous = common_prefix(previous, far), far
        blocks.append(
            QueryBlock(torch.from_numpy(queries), torch.from_numpy(near), mask, torch.from_numpy(far), reused)
        )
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
