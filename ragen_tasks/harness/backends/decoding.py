"""Parts for transformers' `generate`: a cache and an attention that copy less, and stops for each sequence."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_ATTENTION = "ragen_grouped_sdpa"


class ReservedLayer(DynamicLayer):
    """A layer of the cache that takes new tokens in place, up to `capacity`. It serves one call of `generate`."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity, self._room = capacity, list[torch.Tensor]()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Add these tokens, and give the keys and values of all."""
        added, start = (key_states, value_states), self.get_seq_length()
        if not self._room:
            self.lazy_initialization(*added)
            self._room = [states.new_empty(*states.shape[:2], self._capacity, states.shape[3]) for states in added]
        for room, states in zip(self._room, added, strict=True):
            room.narrow(2, start, states.shape[2]).copy_(states)
        keys, values = (room[:, :, : start + key_states.shape[2]] for room in self._room)
        self.keys, self.values = keys, values
        return keys, values


@contextmanager
def grouped_attention(model: Any) -> Iterator[None]:
    """Meanwhile, a model under SDPA does not repeat its keys for every query head, as it would in a padded batch."""
    if model.config._attn_implementation != "sdpa":
        yield
        return
    model.set_attn_implementation(_ATTENTION)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    rows, heads, tokens, width = query.shape
    if tokens > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)  # the heads of a group stand as its queries
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


class EndAfterStops:
    """Forces the end token once a sequence holds one of its stops.

    lm-eval's own criterion ends a batch only when all of its sequences hold the same stop.

    Args:
        stops: For each prompt of the batch.
        decode: From ids to text.
        end: The end token.
    """

    def __init__(self, stops: Sequence[Sequence[str]], decode: Callable[[list[int]], str], end: int) -> None:
        self._stops, self._decode, self._end = stops, decode, end
        self._longest = max((len(stop.encode()) for own in stops for stop in own), default=0)  # in tokens, at most
        self._prompt_width: int | None = None

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if not self._longest or len(ids) != len(self._stops):  # beam search has more
            return logits
        self._prompt_width = self._prompt_width or ids.shape[1]
        tails = ids[:, max(self._prompt_width, ids.shape[1] - self._longest) :].tolist()
        for row, (tail, stops) in enumerate(zip(map(self._decode, tails), self._stops, strict=True)):
            if any(stop in tail for stop in stops):
                logits[row] = -torch.inf
                logits[row, self._end] = 0
        return logits
