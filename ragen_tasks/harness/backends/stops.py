"""Ending each sequence of an `hf` batch at a stop of its own."""

from collections.abc import Callable, Sequence

import torch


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
