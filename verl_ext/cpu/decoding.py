"""Continuous batching: requests join and leave between any two tokens."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch

from verl_ext.cpu.drawing import Request, draw
from verl_ext.cpu.runners import Context, Runner

#: No request joins a pass that has this many tokens. Larger passes are no faster, and fall out of the CPU's cache.
PASS_TOKENS = 1024


@dataclass(eq=False)
class Completion:
    """The end token, or the token that completes a stop string, is included."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    error: Exception | None = None


class Decoder:
    """`add` may be called while another thread is decoding."""

    def __init__(self, runner: Runner, tokenizer: Any, end_ids: Collection[int], max_running: int) -> None:
        self._runner, self._tokenizer, self._end_ids, self._max_running = runner, tokenizer, end_ids, max_running
        self._waiting: deque[Completion] = deque()
        self._running: dict[Completion, tuple[Context, np.random.Generator]] = {}
        self._piece = cache(lambda token: tokenizer.decode([token], skip_special_tokens=True))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> Completion:
        self._waiting.append(completion := Completion(request))
        return completion

    def advance(self) -> list[Completion]:
        """Step until some requests are over, or none is left."""
        over: list[Completion] = []
        while self.busy and not over:
            over = self.step()
        return over

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """One forward pass, and one more token for each running request. Returns those that are over."""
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

    def _admit(self) -> list[Completion]:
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

    def _is_finished(self, completion: Completion) -> bool:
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
