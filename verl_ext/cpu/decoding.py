"""Continuous batching: requests join and leave between any two tokens."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from verl_ext.cpu.runners import Context, ModelRunner

#: No request joins a pass that has this many tokens. Larger passes are no faster, and fall out of the CPU's cache.
PASS_TOKENS = 1024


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


@dataclass(eq=False)
class Generation:
    """The end token, or the token that completes a stop string, is included."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    error: Exception | None = None
    is_aborted: bool = False


class Decoder:
    """`add` may be called, and `aborts` set, while another thread is decoding."""

    #: While this is set, every request ends with the tokens that it has.
    aborts = False

    def __init__(self, runner: ModelRunner, tokenizer: Any, end_ids: Collection[int], max_running: int) -> None:
        self._runner, self._tokenizer, self._end_ids, self._max_running = runner, tokenizer, end_ids, max_running
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, tuple[Context, np.random.Generator]] = {}
        self._piece = cache(lambda token: tokenizer.decode([token], skip_special_tokens=True))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> Generation:
        self._waiting.append(completion := Generation(request))
        return completion

    def advance(self) -> list[Generation]:
        """Step until some requests are over, or none is left."""
        over: list[Generation] = []
        while self.busy and not over:
            over = self.step()
        return over

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """One forward pass, and one more token for each running request. Returns those that are over."""
        if self.aborts:
            return self._abort()
        over = self._admit()
        if not self._running:
            return over
        completions, (contexts, generators) = list(self._running), zip(*self._running.values(), strict=True)
        try:
            drawn = draw(self._runner.logits(contexts), [each.request for each in completions], generators)
        except Exception as error:
            for completion in completions:
                completion.error = error
            self._running.clear()
            self._runner.reset()  # the pass may have left slots unfilled
            return over + completions
        for completion, context, token, log_prob in zip(completions, contexts, *drawn, strict=True):
            completion.token_ids.append(token)
            completion.log_probs.append(log_prob)
            if self._is_finished(completion):
                self._runner.close(context)
                del self._running[completion]
                over.append(completion)
            else:
                self._runner.append(context, token)
        return over

    def _abort(self) -> list[Generation]:
        over = [*self._running, *self._waiting]
        for completion in over:
            completion.is_aborted = True
        self._running.clear()
        self._waiting.clear()
        self._runner.reset()
        return over

    def _admit(self) -> list[Generation]:
        """Start as many waiting requests as fit. Returns those that never can."""
        refused, tokens = [], 0
        while self._waiting and len(self._running) < self._max_running and tokens < PASS_TOKENS:
            request = self._waiting[0].request
            try:
                generator = np.random.default_rng(request.seed)
                context = self._runner.open(request.prompt_ids, request.max_tokens)
            except ValueError as error:
                self._waiting[0].error = error
                refused.append(self._waiting.popleft())
                continue
            if context is None:
                break
            self._running[self._waiting.popleft()] = context, generator
            tokens += context.pending
        return refused

    def _is_finished(self, completion: Generation) -> bool:
        token_ids, request = completion.token_ids, completion.request
        if token_ids[-1] in self._end_ids or len(token_ids) >= request.max_tokens:
            return True
        # Decoding is slow, and only a token with a stop's last character can complete it. Alone, a token may lose
        # its white space or hold part of a character.
        piece = self._piece(token_ids[-1])
        if not any(stop[-1] in piece or stop[-1].isspace() or not stop[-1].isascii() for stop in request.stop):
            return False
        text = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        return any(stop in text for stop in request.stop)
