"""Trying a way of training on packed rows on a real model."""

import random
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.guards import guard, stock_attention
from verl_ext.popmask.layouts import merged, picked_logits, replayed
from verl_ext.popmask.packing import pack


@torch.no_grad()
def largest_error(path: str, mode: str, config: Any = None, trust_remote_code: bool = False) -> float:
    """The largest difference in nats between a small row with pops and one eager forward pass for each context.

    `mode` is `tree`, `replay` or `off`, and `config` replaces the model's own. The weights are loaded in fp32 on the
    CPU, where an exact mode stays under 1e-3. `tree` raises ValueError for a model that the mask cannot serve.
    """
    if mode not in ("tree", "replay", "off"):
        raise ValueError(f"The mode is {mode!r}. Use tree, replay or off.")
    config = config or AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)

    def load(attention: str | None) -> Any:
        own = deepcopy(config)
        own._attn_implementation = attention
        return AutoModelForCausalLM.from_pretrained(
            path, config=own, dtype=torch.float32, trust_remote_code=trust_remote_code
        )

    calls = _nested_pops(config.get_text_config().vocab_size)
    ids, depths, sampled = (column.numpy() for column in pack(calls))
    wanted = np.flatnonzero(sampled) - 1
    model = load(ATTENTION if mode == "tree" else stock_attention(config))
    if mode == "tree":
        guard(model)
        layout = merged(ids, depths, wanted)
    else:
        layout = replayed(ids, depths if mode == "replay" else np.arange(len(ids)), wanted)
    actual = picked_logits(model, layout)
    del model  # one copy in memory at a time

    model = load("eager")
    expected = torch.cat([model(torch.tensor([p + s]), use_cache=False).logits[0, len(p) - 1 : -1] for p, s in calls])
    errors = actual.log_softmax(-1) - expected.log_softmax(-1)
    return errors.gather(1, torch.from_numpy(ids[sampled])[:, None]).abs().max().item()


def _nested_pops(vocabulary: int) -> list[tuple[list[int], list[int]]]:
    rng = random.Random(0)
    question, a, b, c, d, e = ([rng.randrange(vocabulary // 8, vocabulary // 2) for _ in range(6)] for _ in range(6))
    return [(question, a), (question + a + b, c), (question + a + c, d), (question + d, e)]
