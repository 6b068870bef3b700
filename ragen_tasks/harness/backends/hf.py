"""lm-eval's `hf` backend, through the method that gives token ids."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lm_eval.api.model import LM
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList

from ragen_tasks.harness.backends.base import Backend, Call, Replies, Reply
from ragen_tasks.harness.backends.decoding import EndAfterStops, grouped_attention
from ragen_tasks.harness.backends.prefixes import PrefixCache, can_reuse
from ragen_tasks.utils.seeds import derive_seed


class HfBackend(Backend):
    """Batches of similar length, which reuse earlier calls' prefixes. No rank waits for another while it samples."""

    entropy_method = "exact, over the whole vocabulary at temperature 1"
    differentiable = True

    def __init__(self, lm: LM, gen_kwargs: Mapping[str, Any], max_context_tokens: int) -> None:
        super().__init__(lm, gen_kwargs, max_context_tokens)
        self._seed = torch.initial_seed()
        self._batch_size = lm.batch_size
        if self._batch_size == "auto":  # once, since the probe is slow and all ranks must join it
            self._batch_size = lm._detect_batch_size([(None, [0] * self.context_limit, [0])])
        ends = lm.model.generation_config.eos_token_id
        self._ends = sorted({lm.eot_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})
        self._arguments = {key: value for key, value in self.kwargs.items() if key not in ("until", "max_gen_toks")}
        reuses = lm.mixed_precision_dtype is None and can_reuse(lm.model, self._arguments)
        self._prefixes = PrefixCache(lm.model) if reuses else None

    def identity(self) -> dict[str, Any]:
        # A checkpoint's path says little: training overwrites it.
        weights = hashlib.sha256()
        for tensor in self.lm.model.parameters():
            if not tensor.is_meta:
                flat = getattr(tensor, "_local_tensor", tensor).detach().flatten()
                weights.update(flat[:: len(flat) // 4096 + 1].float().cpu().numpy().tobytes())
        return {"weights": weights.hexdigest(), "dtype": str(self.lm.model.dtype), "seed": self._seed}

    def advice(self) -> list[str]:
        advice = []
        if self.lm.batch_size == 1:
            advice.append("Replies are sampled one at a time; add --batch_size 16.")
        if self.lm.device.type == "cpu" and self.lm.model.dtype.itemsize == 2:
            advice.append("Many CPUs are slow in half precision; add dtype=float32 to --model_args.")
        return advice

    def generate(self, calls: Sequence[Call]) -> Replies:
        if self._prefixes:
            self._prefixes.keep_only([call.prompt_ids or [] for call in calls])
        longest_first = sorted(range(len(calls)), key=lambda index: -len(calls[index].prompt_ids or ()))
        for first in range(0, len(calls), self._batch_size):
            batch = longest_first[first : first + self._batch_size]
            yield from zip(batch, self._sample([calls[index] for index in batch]), strict=True)

    def _sample(self, calls: Sequence[Call]) -> list[Reply]:
        lm, entropies = self.lm, []
        end_after_stops = EndAfterStops([call.stops for call in calls], self.decode, self._ends[0])

        def measure(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:  # runs before the temperature is applied
            entropies.append(torch.special.entr(logits.float().softmax(-1)).sum(-1))
            return end_after_stops(ids, logits)

        kwargs, prompt_ids = dict(self._arguments), [call.prompt_ids or [] for call in calls]
        on_cpu = lm.device.type == "cpu"
        if self._prefixes:
            if on_cpu:  # a GPU does better with one padded pass than with one for each prompt
                self._prefixes.prefill(prompt_ids)
            kwargs["past_key_values"] = self._prefixes.cache_for(prompt_ids, self.max_tokens)
        prompts = [torch.tensor(ids, device=lm.device) for ids in prompt_ids]
        context = pad_sequence(prompts, batch_first=True, padding_value=lm.tokenizer.pad_token_id, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        # One stream for the whole run would be the same on every rank, and would start over after a resume.
        torch.manual_seed(derive_seed(self._seed, *(call.seed for call in calls)))
        try:
            with grouped_attention(lm.model) if self._prefixes and on_cpu else nullcontext():
                rows = lm._model_generate(
                    context,
                    max_length=context.shape[1] + self.max_tokens,
                    stop=self.kwargs["until"],
                    attention_mask=mask,
                    **{"eos_token_id": self._ends, "logits_processor": LogitsProcessorList([measure]), **kwargs},
                )
        finally:
            torch.manual_seed(self._seed)
        steps = torch.stack(entropies, dim=1).tolist()
        if len(steps) != len(calls):  # beam search
            steps = [None] * len(calls)
        replies = [self._reply(*row) for row in zip(calls, rows[:, context.shape[1] :].tolist(), steps, strict=True)]
        if self._prefixes:
            self._prefixes.add(kwargs["past_key_values"], prompt_ids, [reply.ids or [] for reply in replies])
        return replies

    def _reply(self, call: Call, ids: list[int], entropies: list[float] | None) -> Reply:
        end = next((at for at, token in enumerate(ids) if token in self._ends), len(ids))
        text, count, cut = self.decode(ids[:end], call.tools), min(end + 1, len(ids)), end == len(ids)
        for stop in self.kwargs["until"]:
            if stop in text:
                count = next(n for n in range(1, end + 1) if stop in self.decode(ids[:n]))
                text, cut = text.partition(stop)[0], False
        if any(stop in text for stop in call.stops):
            count, cut = end, False  # the end token was forced
        entropy = None if entropies is None else sum(entropies[:count])
        return Reply(self._whole_reply(call, text, cut), len(call.prompt_ids or ()), count, cut, entropy, ids[:count])
