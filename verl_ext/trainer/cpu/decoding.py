"""Sampling a batch of requests, each with its own settings, from a transformers model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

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


@dataclass
class Completion:
    """The end token, or the token that completes a stop string, is included."""

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # after temperature, before top-k and top-p


@torch.inference_mode()
def decode(model: Any, tokenizer: Any, end_ids: Collection[int], requests: Sequence[Request]) -> list[Completion]:
    """One forward pass a token for the whole batch. A finished request leaves it."""
    width = max(len(request.prompt_ids) for request in requests)
    tokens = torch.tensor([[0] * (width - len(r.prompt_ids)) + list(r.prompt_ids) for r in requests])
    visible = torch.arange(width) >= torch.tensor([[width - len(r.prompt_ids)] for r in requests])
    generators = [None if r.seed is None else torch.Generator().manual_seed(r.seed) for r in requests]
    completions = [Completion() for _ in requests]
    live, cache = list(range(len(requests))), None

    while live:
        positions = (visible.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = model(
            tokens,
            attention_mask=visible,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        cache, going_on = output.past_key_values, []
        for slot, (i, logits) in enumerate(zip(live, output.logits[:, -1].float(), strict=True)):
            token, log_prob = _draw(logits, requests[i], generators[i])
            completions[i].token_ids.append(token)
            completions[i].log_probs.append(log_prob)
            if token not in end_ids and not _is_finished(requests[i], completions[i].token_ids, tokenizer):
                going_on.append(slot)
        if 0 < len(going_on) < len(live):
            cache.batch_select_indices(torch.tensor(going_on))
        live = [live[slot] for slot in going_on]
        tokens = torch.tensor([completions[i].token_ids[-1:] for i in live])
        visible = torch.nn.functional.pad(visible[going_on], (0, 1), value=True)
    return completions


def _draw(logits: torch.Tensor, request: Request, generator: torch.Generator | None) -> tuple[int, float]:
    log_probs = (logits / (request.temperature or 1.0)).log_softmax(-1)
    if request.temperature == 0:
        token = int(log_probs.argmax())
    else:
        scores = log_probs[None]
        if request.top_k > 0:
            scores = TopKLogitsWarper(request.top_k)(None, scores)
        if request.top_p < 1:
            scores = TopPLogitsWarper(request.top_p)(None, scores)
        token = int(torch.multinomial(scores.softmax(-1), 1, generator=generator))
    return token, float(log_probs[token])


def _is_finished(request: Request, token_ids: list[int], tokenizer: Any) -> bool:
    if len(token_ids) >= request.max_tokens:
        return True
    text = tokenizer.decode(token_ids, skip_special_tokens=True) if request.stop else ""
    return any(stop in text for stop in request.stop)
