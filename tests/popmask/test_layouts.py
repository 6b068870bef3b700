import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from support.calls import random_group, separate_outputs
from support.tiny_model import tiny_model
from verl_ext.popmask import pack
from verl_ext.popmask.exactness import largest_error
from verl_ext.popmask.guards import longest_exact_context, stock_attention, unsupported_reason
from verl_ext.popmask.layouts import merged, picked_logits, picking, replayed
from verl_ext.popmask.plan import chains

TOKENS = st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=4)  # few, so that prefixes meet by chance
EPISODES = st.lists(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=4), min_size=1, max_size=4)

LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 200}
UNMASKABLE = {
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8, "sliding_window": 7},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 7},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "phi3": {"rope_parameters": {"rope_type": "longrope", **LONGROPE}, "original_max_position_embeddings": 200},
}


def end_to_end(episodes):
    ids, depths, sampled = (torch.cat(column).numpy() for column in zip(*map(pack, episodes), strict=True))
    return ids, depths, np.flatnonzero(sampled) - 1


def contexts(episodes):
    return [prompt + sampled[:n] for calls in episodes for prompt, sampled in calls for n in range(len(sampled))]


@given(EPISODES)
def test_a_merged_row_holds_each_prefix_of_a_context_exactly_once(episodes):
    inputs, picks = merged(*end_to_end(episodes))
    ids, depths = inputs["input_ids"][0].numpy(), inputs["position_ids"][0].numpy()
    seen = [ids[chain.path[: depths[i] + 1]].tolist() for chain in chains(depths) for i in range(*chain[:2])]
    assert [seen[pick] for pick in picks] == contexts(episodes)
    prefixes = {tuple(context[: n + 1]) for context in contexts(episodes) for n in range(len(context))}
    assert sorted(map(tuple, seen)) == sorted(prefixes)


@given(EPISODES)
def test_replay_has_one_row_for_each_context_that_no_other_continues(episodes):
    inputs, picks = replayed(*end_to_end(episodes))
    rows, width = inputs["input_ids"].shape
    assert [inputs["input_ids"][pick // width, : pick % width + 1].tolist() for pick in picks] == contexts(episodes)
    distinct = set(map(tuple, contexts(episodes)))
    assert rows == sum(not any(other[: len(own)] == own for other in distinct - {own}) for own in distinct)


@pytest.mark.parametrize("name", UNMASKABLE)
@torch.no_grad()
def test_replay_serves_models_that_the_mask_cannot(name):
    eager, episodes = tiny_model(name, "eager", **UNMASKABLE[name]), random_group(0, size=2)
    assert unsupported_reason(eager.config)
    model = tiny_model(name, stock_attention(eager.config), **UNMASKABLE[name])
    expected = torch.cat([separate_outputs(eager, calls) for calls in episodes])
    torch.testing.assert_close(picked_logits(model, replayed(*end_to_end(episodes))), expected, atol=1e-4, rtol=0)


def test_only_a_rope_that_changes_limits_the_context():
    assert longest_exact_context(tiny_model("phi3", **UNMASKABLE["phi3"]).config) == 200
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
    assert longest_exact_context(AutoConfig.for_model("llama", rope_parameters=yarn)) is None


def test_picking_notices_a_model_that_goes_round_its_hook():
    model = tiny_model("opt", ffn_dim=8)
    with pytest.raises(RuntimeError, match="bypasses"), picking(model, torch.tensor([0])):
        model(torch.tensor([[5, 6]]))


def test_the_largest_error_tells_exact_modes_from_others(tmp_path):
    tiny_model().save_pretrained(llama := tmp_path / "llama")
    assert max(largest_error(llama, "tree"), largest_error(llama, "replay")) < 1e-4
    assert largest_error(llama, "off") > 0.5
    tiny_model("gemma2", **UNMASKABLE["gemma2"]).save_pretrained(gemma := tmp_path / "gemma")
    assert largest_error(gemma, "replay") < 1e-4
    with pytest.raises(ValueError, match="soft-caps"):
        largest_error(gemma, "tree")
