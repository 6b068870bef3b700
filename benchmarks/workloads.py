"""The model shapes and the episodes of the training benchmarks. This needs only torch and transformers."""

import random

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from verl_ext.popmask import pack
from verl_ext.popmask.plan import chains

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_DELTA_SIZES = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
SHAPES = {
    "SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3, 64),
    "Qwen2.5-0.5B": ("qwen2", 151936, 896, 4864, 24, 14, 2, 64),
    "Qwen2.5-3B": ("qwen2", 151936, 2048, 11008, 36, 16, 2, 128),
    "Qwen3.5-2B": ("qwen3_5_text", 248320, 2048, 6144, 24, 8, 2, 256, 16, 16, 128, 128),
    # No published model: Qwen3.5's layers, with about as many parameters as SmolLM2-135M.
    "Qwen3.5-140M": ("qwen3_5_text", 49152, 576, 1728, 24, 4, 1, 128, 4, 4, 128, 128),
}
_WORDS = range(1024)


def random_model(shape, dtype=torch.float32, **changes):
    kind, *sizes = SHAPES[shape]
    settings = {**dict(zip(_SIZES + _DELTA_SIZES, sizes, strict=False)), "tie_word_embeddings": True, **changes}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, use_cache=False, **settings), dtype=dtype)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # states last for 1 to 1,000 tokens. As initialized, none would outlast a token
            weight.data.uniform_(-7, 0)
    return model


def episode(turns, summary_every=0, window=0, seed=0, read=400):
    """The calls of an episode. After a prompt of 600 tokens, each turn samples 40 tokens and reads some more.

    A summary samples 60 tokens, and pops the turns since the last one. A window keeps that many turns in view.
    """
    rng = random.Random(seed)
    kept, recent, calls = random.Random("prompt").choices(_WORDS, k=600), [], []

    def call(length):
        calls.append((kept + [token for turn in recent[-window:] for token in turn], rng.choices(_WORDS, k=length)))
        return calls[-1][1]

    for turn in range(1, turns + 1):
        recent.append(call(40) + rng.choices(_WORDS, k=read))
        if summary_every and turn % summary_every == 0:
            kept, recent = kept + call(60), []
    return calls


def end_to_end(episodes):
    """The packed sequences' tokens and depths, and the tokens whose next one has loss."""
    ids, depths, sampled = (torch.cat(column).numpy() for column in zip(*map(pack, episodes), strict=True))
    return ids, depths, np.flatnonzero(sampled) - 1


def segments(episodes):
    """One sequence for each stretch between two context edits: its tokens, and which of them it trains on."""
    ids, depths, wanted = end_to_end(episodes)
    return [(ids[c.path], np.isin(c.path - 1, wanted) & (c.path > c.start)) for c in chains(depths)]
