"""The GPU's kernel: variable-length flash attention, in which each chain is a sequence over the keys of its path."""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_ext.popmask.kernels.flash import Attention
from verl_ext.popmask.plan import Plan

#: About the most keys in one call. Its backward pass holds their gradients once for every head of the queries.
KEYS_AT_ONCE = 2**17

# The two operators behind torch's `varlen_attn`, which would keep all gathered keys until the backward pass.
_flash = torch.ops.aten._flash_attention_forward
_flash_backward = torch.ops.aten._flash_attention_backward


class _FlashCall(NamedTuple):
    queries: slice
    keys: Tensor | None  # indices into the row; None where they are the queries' own tokens
    sequences: tuple[Tensor, Tensor, int, int]  # the offsets of queries and of keys; the longest of each

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor[self.queries] if self.keys is None else tensor.index_select(0, self.keys)


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: Plan, window: int | None, scale: float | None
) -> Tensor:
    return Attention.apply(query, key, value, sinks, plan.once(_Varlen, window), scale)


class _Varlen:
    def __init__(self, plan: Plan, window: int | None) -> None:
        def offsets(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=plan.device)

        # Flash attention aligns a sequence's last query with its last key, which is where a chain stands on its path.
        self._reach: dict[str, Any] = {"window_size_left": window - 1 if window else -1, "window_size_right": 0}
        self._calls = []
        seen = [chain.path[chain.start - chain.stop - window + 1 if window else 0 :] for chain in plan.chains]
        numbers = [total // KEYS_AT_ONCE for total in accumulate(map(len, seen))]
        for _, group in groupby(zip(numbers, plan.chains, seen, strict=True), key=lambda entry: entry[0]):
            _, chains, paths = zip(*group, strict=True)
            queries, keys = [chain.stop - chain.start for chain in chains], list(map(len, paths))
            indices = None if queries == keys else torch.from_numpy(np.concatenate(paths)).to(plan.device)
            sequences = offsets(queries), offsets(keys), max(queries), max(keys)
            self._calls.append(_FlashCall(slice(chains[0].start, chains[-1].stop), indices, sequences))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        outputs, log_sums = [], []
        for call in self._calls:
            inputs = query[call.queries], call.gather(key), call.gather(value)
            output, log_sum, *self._dropout_state, _ = _flash(
                *inputs, *call.sequences, 0.0, True, False, scale=scale, **self._reach
            )
            outputs.append(output)
            log_sums.append(log_sum.T)
        return _joined(outputs), _joined(log_sums)

    def backward(
        self, d_output: Tensor, inputs: list[Tensor], output: Tensor, log_sums: Tensor, scale: float | None
    ) -> list[Tensor]:
        query, key, value = inputs
        # A prompt's gradient is a sum over all chains, which half precision would round at every term.
        d_queries, totals = [], [log_sums.new_zeros(tensor.shape) for tensor in (key, value)]
        for call in self._calls:
            own = call.queries
            tensors = d_output[own].contiguous(), query[own], call.gather(key), call.gather(value), output[own]
            settings = *call.sequences, 0.0, True, *self._dropout_state
            d_query, *shares = _flash_backward(
                *tensors, log_sums[own].T.contiguous(), *settings, scale=scale, **self._reach
            )
            d_queries.append(d_query)
            for total, share in zip(totals, shares, strict=True):
                if call.keys is None:
                    total[own] += share
                else:
                    total.index_add_(0, call.keys, share.to(total))
        return [_joined(d_queries), *totals]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
