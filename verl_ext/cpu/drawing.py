"""Drawing one token for each row of logits, each with its own settings and its own generator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Request:
    """The settings have vLLM's names and meanings."""

    prompt_ids: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: Sequence[str] = ()
    seed: int | None = None

    def check(self, vocabulary: int) -> None:
        if not self.prompt_ids or not 0 <= min(self.prompt_ids) <= max(self.prompt_ids) < vocabulary:
            raise ValueError(f"A prompt needs tokens, all below {vocabulary}. Does the tokenizer belong to the model?")
        if self.max_tokens < 1 or self.temperature < 0 or not 0 < self.top_p <= 1 or not all(self.stop):
            raise ValueError(
                "A request needs max_tokens >= 1, temperature >= 0, 0 < top_p <= 1 and no empty stop string. "
                f"It has {self.max_tokens}, {self.temperature}, {self.top_p} and {self.stop}."
            )


def draw(
    logits: torch.Tensor, requests: Sequence[Request], generators: Sequence[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """Tokens, and their log-probabilities after temperature and before top-k and top-p."""
    temperatures = torch.tensor([request.temperature or 1.0 for request in requests])
    log_probs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    if log_probs[:, 0].isnan().any():
        raise FloatingPointError("The model's logits are not finite. Has training diverged?")
    weights = log_probs.exp()
    for row, request in enumerate(requests):
        if request.temperature and (request.top_k > 0 or request.top_p < 1):
            weights[row] = _truncated(log_probs[row, None], request).exp()[0]
    tokens = _race(weights, generators)
    if greedy := [row for row, request in enumerate(requests) if not request.temperature]:
        tokens[greedy] = logits[greedy].argmax(-1)
    return tokens.tolist(), log_probs.gather(1, tokens[:, None])[:, 0].tolist()


def _truncated(scores: torch.Tensor, request: Request) -> torch.Tensor:
    if request.top_k > 0:
        scores = TopKLogitsWarper(request.top_k)(None, scores)
    if request.top_p < 1:
        scores = TopPLogitsWarper(request.top_p)(None, scores)
    return scores


def _race(weights: torch.Tensor, generators: Sequence[np.random.Generator]) -> torch.Tensor:
    """The greatest weight / exponential draw wins: first among blocks of tokens, then inside the winning block.

    Rounding differs a little between batches. It changes the winner of a race only in a near tie, whereas it would
    shift every boundary of a cumulative sum. Two rounds need 2 sqrt(vocabulary) draws.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    blocks = torch.nn.functional.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    times = torch.from_numpy(np.stack([generator.standard_exponential((2, side)) for generator in generators]))
    block = (blocks.sum(2) / times[:, 0]).argmax(1)
    return block * side + (blocks[torch.arange(len(block)), block] / times[:, 1]).argmax(1)
