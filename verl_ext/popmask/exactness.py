"""Trusting a model by its behaviour: a packed sequence is compared with separate forward passes.

The comparison runs on a miniature of the model, with the same class, layers and settings but narrow, with random
weights, and with windows and top-k limits so short that a few dozen tokens pass them. So it takes about a second on
the CPU for a model of any size, and fp32 tells a wrong mask from rounding.
"""

import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from importlib.util import find_spec
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from transformers import MODEL_MAPPING, PretrainedConfig
from transformers.utils import logging

from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.families import ropes, stock_attention, unsupported_reason
from verl_ext.popmask.guards import guard
from verl_ext.popmask.layouts import Layout, merged, picked_logits, replayed
from verl_ext.popmask.packing import pack

#: In nats. Rounding gives about 1e-5, and a wrong mask about 1.
TOLERANCE = 1e-3

_VOCABULARY, _MOST_PARAMETERS = 64, 300_000_000
#: The most that a miniature has of each setting that one of these patterns finds.
_CAPS = {
    r"vocab_size": _VOCABULARY,
    r"token_(id|index)$": _VOCABULARY - 1,
    r"intermediate_size|ffn_(dim|hidden_size)|n_inner|lora_rank|hidden_size_per_layer": 32,
    r"experts|moe_k$|moe_topk": 2,  # every token takes both, so that no rounding changes a route
    r"^n_group$|^topk_group$": 1,
    r"^depth$": 1,
    r"window(_size)?$|attention_chunk_size|floor_scale|index_topk": 8,
}
_GPU_KERNELS = {"FusedRMSNormGated", "chunk_gated_delta_rule", "torch_chunk_gated_delta_rule", "causal_conv1d_fn"}
#: How the log-probabilities of the labels, or a critic's values, come out of a model and a layout.
ReadOut = Callable[[Any, Layout, torch.Tensor], torch.Tensor]


def by_logits(model: Any, layout: Layout, labels: torch.Tensor) -> torch.Tensor:
    return _scores(picked_logits(model, layout), labels)


class Probe:
    """A miniature, and its outputs from one eager forward pass for each context.

    `build` makes a model of a config. If the miniature does not run, `untried` says why, and only the config counts.
    """

    def __init__(self, config: Any, build: Callable[[Any], Any]) -> None:
        self._original, self._build = config, build
        rng = random.Random(0)
        question, a, b, c, d, e = (rng.choices(range(16, 60), k=length) for length in (12, 7, 9, 2, 10, 6))
        calls = [(question, a), (question + a + b, c), (question + a + c, d), (question + d, e), (b, a)]
        self._ids, self._depths, sampled = (column.numpy() for column in pack(calls))
        self._wanted, self._labels = np.flatnonzero(sampled) - 1, torch.from_numpy(self._ids[sampled])
        self.untried: str | None = None
        try:
            self._config = _miniature(config)
            with _on_the_cpu(config), torch.no_grad():
                self._expected = self._separately(calls)
        except Exception as error:  # as for a model with code of its own that needs a GPU
            self.untried = f"its miniature does not run on the CPU ({type(error).__name__}: {error})"

    def fault(
        self,
        replays: bool,
        patched: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
        score: ReadOut = by_logits,
    ) -> str | None:
        """Why the mask, or replay, is not exact for the model within `patched(model)`."""
        reason = None if replays else unsupported_reason(self._original)
        if reason or self.untried:
            return reason
        layout = (replayed if replays else merged)(self._ids, self._depths, self._wanted)
        try:
            with _on_the_cpu(self._config), torch.no_grad():
                model = self._model(stock_attention(self._config) if replays else ATTENTION)
                with patched(model):
                    if not replays:
                        guard(model)
                    gap = (score(model, layout, self._labels) - self._expected).abs().max().item()
        except Exception as error:  # a model can object in any way
            return f"a trial pass raised {type(error).__name__}: {error}"
        return None if gap < TOLERANCE else f"a packed sequence is {gap:.2g} nats off its separate passes"

    def _separately(self, calls: list[tuple[list[int], list[int]]]) -> torch.Tensor:
        with torch.device("meta"):
            if (size := self._build(deepcopy(self._config)).num_parameters()) > _MOST_PARAMETERS:
                raise ValueError(f"it would have {size:,} parameters")
        model = self._model("eager")
        logits = [model(torch.tensor([p + s]), use_cache=False).logits[0, len(p) - 1 : -1] for p, s in calls]
        return _scores(torch.cat(logits), self._labels)

    def _model(self, attention: str | None) -> Any:
        config = deepcopy(self._config)
        config._attn_implementation = attention
        torch.default_generator.manual_seed(0)
        model = self._build(config).float().eval()
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # or a recurrent state would be gone after one token
                weight.fill_(-3)
            elif "q_norm" in name:  # or Gemma 4's attention would be so sharp that it magnifies rounding
                weight *= 0.1
            else:  # also biases and sinks, which start at 0
                weight += torch.randn_like(weight) * (0.1 if weight.dim() == 1 else 0.5 * weight[0].numel() ** -0.5)
        return model


@contextmanager
def _on_the_cpu(config: Any) -> Iterator[None]:
    """Meanwhile a family runs as if no GPU kernel were installed, says nothing of it, and draws no random numbers."""
    known, verbosity = MODEL_MAPPING.get(type(config), None), logging.get_verbosity()
    names = vars(sys.modules[known.__module__]) if known else {}
    kernels = {name: names[name] for name in names.keys() & _GPU_KERNELS}
    # Older versions of transformers take None for a missing kernel. Newer ones wrap the function in torch.
    is_older = "is_fast_path_available" in names
    names.update({name: None if is_older and "torch" not in name else unwrap(kernels[name]) for name in kernels})
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        names.update(kernels)
        logging.set_verbosity(verbosity)


def _scores(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return logits[:, 0] if logits.shape[1] == 1 else logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


def _miniature(config: Any) -> Any:
    config = deepcopy(config)
    config._attn_implementation = "eager"
    _shrink(config)
    text = config.get_text_config()
    for tower in vars(config).values():
        if isinstance(tower, PretrainedConfig) and hasattr(tower, "out_hidden_size"):
            tower.out_hidden_size = text.hidden_size
    for rope in ropes(text):
        if "original_max_position_embeddings" in rope and rope.get("rope_type") != "longrope":
            rope["original_max_position_embeddings"] = 8  # past it, some models scale their queries
    return config


def _shrink(config: Any) -> None:
    """Change a config and its parts in place. Heads keep their width, on which other settings depend."""
    # Without its kernels, Mamba2 runs on a scan in torch, which for some models is wrong past the first chunk.
    caps = _CAPS if find_spec("mamba_ssm") else {**_CAPS, r"^(mamba_)?chunk_size": 8}
    for name, value in list(vars(config).items()):
        if isinstance(value, PretrainedConfig):
            _shrink(value)
        elif type(value) is int and (found := [cap for pattern, cap in caps.items() if re.search(pattern, name)]):
            setattr(config, name, min(value, *found))
    key = "num_attention_heads" if hasattr(config, "num_attention_heads") else "num_heads"
    heads, hidden = getattr(config, key, None), getattr(config, "hidden_size", None)
    if type(heads) is int and hidden and heads > 2:
        config.hidden_size = 2 * (getattr(config, "head_dim", None) or hidden // heads)
        setattr(config, key, 2)
        for name, value in list(vars(config).items()):
            if type(value) is int and name.endswith(("key_value_heads", "kv_heads", "_key_heads", "_value_heads")):
                setattr(config, name, 2 if value >= heads else 1)
