"""Two ways from contexts to their next logits: a fast one, and a plain one that serves any model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import psutil
import torch

from verl_ext.cpu.paged import PAGED, PagedPass, Store
from verl_ext.cpu.prefixes import PrefixTree, Trail
from verl_ext.popmask.families import has_plain_attention, unsupported_reason

#: The store takes at most this, and at most a quarter of the memory that is free at start.
MAX_STORE_BYTES = 4 * 2**30
MAX_SLOTS = 2**20


@dataclass(eq=False)
class Context:
    tokens: list[int]
    pending: int  # how many of the last tokens the model has yet to see
    state: Any = None  # the runner's own


class ModelRunner(Protocol):
    def open(self, prompt_ids: Sequence[int], max_tokens: int) -> Context | None:
        """None while there is no room. The next call of `logits` must include the context."""

    def append(self, context: Context, token: int) -> None: ...

    def logits(self, contexts: Sequence[Context]) -> torch.Tensor:
        """(contexts, vocabulary)"""

    def close(self, context: Context) -> None: ...

    def reset(self) -> None:
        """Forget every context and all that was computed."""


class PlainRunner:
    """One context at a time, with the model's own cache and no padding, as `generate` would run it."""

    def __init__(self, model: Any) -> None:
        self._model, self._busy = model, False

    def open(self, prompt_ids: Sequence[int], max_tokens: int) -> Context | None:
        if self._busy:
            return None
        self._busy = True
        return Context(list(prompt_ids), len(prompt_ids))

    def append(self, context: Context, token: int) -> None:
        context.tokens.append(token)
        context.pending = len(context.tokens) if context.state is None else 1  # some models return no cache

    def logits(self, contexts: Sequence[Context]) -> torch.Tensor:
        [context] = contexts
        output = self._model(
            torch.tensor([context.tokens[-context.pending :]]),
            position_ids=torch.arange(len(context.tokens))[None, -context.pending :],
            past_key_values=context.state,
            use_cache=True,
            logits_to_keep=1,
        )
        context.state = output.get("past_key_values")
        return output.logits[:, -1]

    def close(self, context: Context) -> None:
        self._busy = False

    def reset(self) -> None:
        self._busy = False


class PagedRunner:
    """All contexts in one forward pass, over only the tokens that no context has had before."""

    def __init__(self, model: Any, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        self.reset()

    def reset(self) -> None:
        self._tree = PrefixTree(self._capacity)
        self.store: Store = []

    def open(self, prompt_ids: Sequence[int], max_tokens: int) -> Context | None:
        if (length := len(prompt_ids) + max_tokens) > self._capacity:
            raise ValueError(
                f"A request may reach {length} tokens, and the rollout server has memory for {self._capacity}. "
                "Lower ext.max_context_tokens or ext.max_tokens."
            )
        path = self._tree.open(length)
        return None if path is None else Context(list(prompt_ids), self._tree.extend(path, prompt_ids), path)

    def append(self, context: Context, token: int) -> None:
        context.tokens.append(token)
        context.pending = self._tree.extend(context.state, [token])

    def close(self, context: Context) -> None:
        self._tree.close(context.state)

    def logits(self, contexts: Sequence[Context]) -> torch.Tensor:
        # Equal contexts end in one slot, and at most one of them has it to fill. Where none does, the last token is
        # computed again, for its logits.
        ends = [_last_slot(context.state) for context in contexts]
        distinct: dict[int, Context] = {}
        for end, context in zip(ends, contexts, strict=True):
            if context.pending or end not in distinct:
                distinct[end] = context
        order = sorted(distinct, key=lambda end: distinct[end].pending > 1)
        parts = [(distinct[end], max(1, distinct[end].pending)) for end in order]

        one_pass = PagedPass(
            self.store,
            self._capacity,
            singles=[context.state.slots for context, count in parts if count == 1],
            chunks=[(context.state.slots, count) for context, count in parts if count > 1],
        )
        tokens = [token for context, count in parts for token in context.tokens[-count:]]
        positions = [i for context, count in parts for i in range(len(context.tokens) - count, len(context.tokens))]
        logits = self._model(
            torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            use_cache=False,
            logits_to_keep=torch.tensor(list(accumulate(count for _, count in parts))) - 1,
            paged_pass=one_pass,
        ).logits[0]
        if one_pass.layers_done < self._model.config.get_text_config().num_hidden_layers:
            raise NotImplementedError("not all of its layers attend through transformers' AttentionInterface")
        rows = {end: row for row, end in enumerate(order)}
        return logits if order == ends else logits[[rows[end] for end in ends]]


def _last_slot(path: Trail) -> int:
    return int(path.slots[-1])


@torch.no_grad()
def choose_runner(model: Any, share: float = 1.0) -> tuple[ModelRunner, str | None]:
    """The fast runner if it agrees with the model's own attention on a probe, or else the plain one and the reason.

    `share` is this server's part of the machine's memory.
    """
    if not has_plain_attention(model.config):
        return PlainRunner(model), unsupported_reason(model.config) or "it has recurrent layers or attention sinks"
    size = model.get_input_embeddings().num_embeddings
    first, second = torch.randint(size, (2, 9), generator=torch.Generator().manual_seed(0)).tolist()
    texts = [first, first[:3] + second[:4], second]
    expected = torch.cat([model(torch.tensor([text])).logits[0, -2:].float() for text in texts])

    stock, probe = model.config._attn_implementation, PagedRunner(model, capacity=64)
    try:
        model.set_attn_implementation(PAGED)
        error = (_last_two_logits(probe, texts) - expected).abs().max()
        if not error <= expected.abs().max() * (1e-4 if model.dtype == torch.float32 else 5e-2):
            raise NotImplementedError("its logits change when contexts share a forward pass")
    except Exception as fault:  # a model can object in any way
        model.set_attn_implementation(stock)
        return PlainRunner(model), str(fault) if isinstance(fault, NotImplementedError) else repr(fault)

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):  # MKL multiplies a few dozen rows faster by columns
            module.weight.data = module.weight.data.T.contiguous().T
    slot_bytes = sum(part[:, 0].nbytes for layer in probe.store for part in layer)
    budget = min(MAX_STORE_BYTES, psutil.virtual_memory().available * share / 4)
    return PagedRunner(model, min(MAX_SLOTS, int(budget / slot_bytes))), None


def _last_two_logits(runner: ModelRunner, texts: list[list[int]]) -> torch.Tensor:
    contexts = [context for text in texts if (context := runner.open(text[:-1], 1))]
    before = runner.logits(contexts)
    for context, text in zip(contexts, texts, strict=True):
        runner.append(context, text[-1])
    return torch.stack([before, runner.logits(contexts)], dim=1).flatten(0, 1).float()
