"""The `hf` backend's cache of prefixes, against `generate` on each prompt alone."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from ragen_tasks.harness.backends import prefixes
from ragen_tasks.harness.backends.decoding import grouped_attention
from ragen_tasks.harness.backends.prefixes import PrefixCache, can_reuse
from support.tiny_model import tiny_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SETTINGS = {
    "mistral": {"sliding_window": None},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
}
REPLY = 4
GREEDY = {"max_new_tokens": REPLY, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


def play(model, prefill, seed=0):
    """Rounds of three contexts that grow and pop. Each batch's logits are compared; gives the tokens not computed."""
    rng, cache, reused = random.Random(seed), PrefixCache(model), 0
    question = rng.choices(range(3, 64), k=20)
    prompts = [question, question, question[:9] + rng.choices(range(3, 64), k=30)]
    for _ in range(3):
        cache.keep_only(prompts)
        if prefill:
            cache.prefill(prompts)
        ids = pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_value=-1, padding_side="left")
        past = cache.cache_for(prompts, REPLY)
        reused += past.get_seq_length()
        with grouped_attention(model):
            output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), past_key_values=past, **GREEDY)
        replies = output.sequences[:, ids.shape[1] :].tolist()
        cache.add(past, prompts, replies)
        for prompt, reply, logits in zip(prompts, replies, torch.stack(output.logits, dim=1), strict=True):
            expected = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        contexts = [
            (prompt + reply)[: rng.choice([17, 99, 99])] for prompt, reply in zip(prompts, replies, strict=True)
        ]
        prompts = [context + rng.choices(range(3, 64), k=rng.randrange(12)) for context in contexts]
    return reused, cache


@pytest.mark.parametrize("prefill", [False, True], ids=["as on a GPU", "as on the CPU"])
@pytest.mark.parametrize("name", sorted(prefixes.FAMILIES))
def test_reused_prefixes_give_the_logits_of_a_plain_pass(name, prefill):
    model = tiny_model(name, **SETTINGS.get(name, {})).eval()
    assert can_reuse(model, {"do_sample": False})
    assert play(model, prefill, seed=len(name))[0] >= 2 * prefixes.PAGE


def test_the_cache_stays_within_its_limit_and_forgets_ended_episodes(monkeypatch):
    page = 2 * 2 * 2 * prefixes.PAGE * 8 * 4
    monkeypatch.setattr(prefixes, "MAX_BYTES", 3 * page)
    _, cache = play(tiny_model(), prefill=True)
    assert sum(own.states.untyped_storage().nbytes() for own in cache._pages.values()) == 3 * page
    cache.keep_only([])
    assert not cache._pages


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {"num_beams": 2}),
        ({"model_type": "mistral", "sliding_window": 7}, {}),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, {}),
        ({"model_type": "mamba", "state_size": 4, "attention": "eager"}, {}),
    ],
)
def test_nothing_is_reused_where_it_could_change_a_reply(config, arguments):
    assert not can_reuse(tiny_model(**config), arguments)
