from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from support.calls import trees
from support.families import family_config, family_model
from verl_ext.popmask import pack
from verl_ext.popmask.families import longest_exact_context
from verl_ext.popmask.layouts import cut, merged, picking, replayed
from verl_ext.popmask.plan import chains

TOKENS = st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=4)  # few, so that prefixes meet by chance
EPISODES = st.lists(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=4), min_size=1, max_size=4)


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


@given(EPISODES, st.integers(0, 30), st.booleans())
def test_passes_hold_every_wanted_token_once_and_never_exceed_the_budget_or_one_context(episodes, budget, replays):
    ids, depths, wanted = end_to_end(episodes)
    parts = cut(ids, depths, wanted, budget, replays)
    assert sorted(np.concatenate(parts)) == list(range(len(wanted)))
    limit = max(budget, *map(len, contexts(episodes)))
    assert all((replayed if replays else merged)(ids, depths, wanted[part]).tokens <= limit for part in parts)
    assert replays or max(map(len, parts)) <= limit  # nor do its logits


@given(trees(), st.integers(0, 40))
def test_no_other_cut_of_a_tree_repeats_fewer_tokens(depths, budget):
    depths, ids = depths.numpy(), np.arange(len(depths))
    leaves = np.array([chain.stop - 1 for chain in chains(depths)])

    def sizes(parts):
        return [merged(ids, depths, leaves[part]).tokens for part in parts]

    places = range(1, len(leaves))
    cuts = (list(own) for count in range(len(leaves)) for own in combinations(places, count))
    others = [sizes(np.split(np.arange(len(leaves)), own)) for own in cuts]
    fewest = min(sum(own) for own in others if max(own) <= max(budget, depths[leaves].max() + 1))
    assert sum(sizes(cut(ids, depths, leaves, budget, replays=False))) <= fewest


@pytest.mark.parametrize(("budget", "sizes"), [(100, [87]), (70, [29, 58]), (40, [29, 29, 29])])
def test_a_group_stays_in_one_pass_where_it_fits(budget, sizes):
    episodes = [[([1 + group] * 20, [10 + rollout] * 4)] for rollout in range(3) for group in range(3)]
    ids, depths, wanted = end_to_end(episodes)
    parts = cut(ids, depths, wanted, budget, replays=False)
    assert sorted(merged(ids, depths, wanted[part]).tokens for part in parts) == sizes


def test_only_a_rope_that_changes_limits_the_context():
    assert longest_exact_context(family_config("phi3")) == 200
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
    assert longest_exact_context(AutoConfig.for_model("llama", rope_parameters=yarn)) is None


def test_picking_notices_a_model_that_goes_round_its_hook():
    model = family_model("llama")
    with pytest.raises(RuntimeError, match="bypasses"), picking(model, torch.tensor([0])):
        model.model.forward(torch.tensor([[5, 6]]))
