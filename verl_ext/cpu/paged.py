"""Attention over a store of keys and values in which a token has one slot, however many contexts hold it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

PAGED = "verl_ext_paged"

#: For each layer, its keys and its values, each (heads, slots, width) in fp32.
Store = list[tuple[torch.Tensor, torch.Tensor]]

warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks are implicitly)")


class PagedPass:
    """One forward pass over a flat row: the last token of each of `singles`, then the last tokens of each of `chunks`.

    A context is given as the slots of all its tokens. Each layer stores the whole row before it attends, so one
    context may read what another adds in the same pass.
    """

    def __init__(
        self, store: Store, capacity: int, singles: Sequence[np.ndarray], chunks: Sequence[tuple[np.ndarray, int]]
    ) -> None:
        self.layers_done = 0
        self._store, self._capacity, self._singles = store, capacity, singles
        self._chunks = [(torch.from_numpy(slots).long(), count) for slots, count in chunks]
        written = [*(slots[-1:] for slots in singles), *(slots[-count:] for slots, count in chunks)]
        self._written = torch.from_numpy(np.concatenate(written)).long()
        self._patterns: dict[tuple[int, int, int | None], tuple[torch.Tensor, torch.Tensor]] = {}
        self._masks: dict[tuple[int, int, int | None], torch.Tensor] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, scale: float
    ) -> torch.Tensor:
        """Takes (heads, tokens, width) and returns (tokens, heads, width)."""
        if self.layers_done == len(self._store):
            self._store.append((self._empty_like(key), self._empty_like(value)))
        keys, values = self._store[self.layers_done]
        self.layers_done += 1
        keys[:, self._written], values[:, self._written] = key, value

        singles, *chunks = query.split([len(self._singles), *(count for _, count in self._chunks)], dim=1)
        outputs = [self._attend_singles(singles, keys, values, window, scale)] if self._singles else []
        for queries, (slots, count) in zip(chunks, self._chunks, strict=True):
            plain = count == len(slots) and window is None
            output = scaled_dot_product_attention(
                queries[None],
                keys.index_select(1, slots)[None],
                values.index_select(1, slots)[None],
                None if plain else self._mask(count, len(slots), window),
                is_causal=plain,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _empty_like(self, states: torch.Tensor) -> torch.Tensor:
        return states.new_empty(len(states), self._capacity, states.shape[2])

    def _mask(self, count: int, length: int, window: int | None) -> torch.Tensor:
        if (count, length, window) not in self._masks:
            distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
            hidden = (distance < 0) | (distance >= (window or length))
            self._masks[count, length, window] = torch.zeros(count, length).masked_fill_(hidden, -torch.inf)
        return self._masks[count, length, window]

    def _attend_singles(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float
    ) -> torch.Tensor:
        """Both products read the store in place. Gathering each context first took twice as long."""
        heads, count, width = query.shape
        if (shape := (heads, len(keys), window)) not in self._patterns:
            self._patterns[shape] = self._pattern(*shape)
        pattern, padding = self._patterns[shape]
        queries = query.reshape(len(keys), -1, count, width).transpose(1, 2).reshape(-1, width)
        scores = torch.sparse.sampled_addmm(pattern, queries, keys.flatten(0, 1).T, beta=0.0, alpha=scale).values()
        weights = scores.view(len(keys), count, -1, padding.shape[-1]).add_(padding).softmax(-1)
        output = embedding_bag(
            pattern.col_indices(),
            values.flatten(0, 1),
            pattern.crow_indices(),
            mode="sum",
            per_sample_weights=weights.flatten(),
            include_last_offset=True,
        )
        return output.view(len(keys), count, -1, values.shape[2]).transpose(0, 1).reshape(count, heads, -1)

    def _pattern(self, heads: int, key_heads: int, window: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Which keys each (key head, context, query head) reads, in an order that keeps them in the CPU's cache."""
        seen = [slots[-window:] if window else slots for slots in self._singles]
        lengths = np.array([len(slots) for slots in seen])
        real = np.arange(lengths.max()) < lengths[:, None]
        table = np.full(real.shape, seen[0][0], dtype=np.int32)  # a filled slot: an empty one may hold NaN
        table[real] = np.concatenate(seen)
        first_rows = torch.arange(key_heads, dtype=torch.int32).view(-1, 1, 1, 1) * self._capacity
        columns = (first_rows + torch.from_numpy(table)[:, None]).expand(-1, -1, heads // key_heads, -1).flatten()
        starts = torch.arange(0, len(columns) + 1, int(lengths.max()), dtype=torch.int32)
        size = (heads * len(seen), key_heads * self._capacity)
        pattern = torch.sparse_csr_tensor(starts, columns, torch.zeros(len(columns)), size, check_invariants=False)
        return pattern, torch.from_numpy(np.where(real, 0, -np.inf)).float()[:, None]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: int | None,
    *,
    paged_pass: PagedPass,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("it has soft-capped scores or attention sinks")
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    output = paged_pass.attend(query[0].float(), key[0].float(), value[0].float(), attention_mask, scale)
    return output[None].to(query.dtype), None


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for a layer's mask. Every model tells its mask of a sliding window; not all tell their attention."""
    return local_size


AttentionInterface.register(PAGED, _attention)
AttentionMaskInterface.register(PAGED, _window)
