import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from verl_ext.algorithms.advantages import (
    bi_level_gae,
    gae,
    levelled,
    on_tokens,
    outcome_advantages,
    process_credit,
    step_advantages,
    whitened,
)

WEIGHTS = {"format": 0.1, "retrieval": 0.2}


def credit(rewards, groups, limit=0.5):
    actions = [len(next(iter(own.values()))) for own in rewards]
    return [own.tolist() for own in process_credit(rewards, actions, groups, WEIGHTS, limit)]


def test_the_outcome_advantage_is_a_z_score_within_the_group():
    # Group a: mean 1/4, sample deviation 1/2. Group b: mean 3, deviation sqrt(2).
    outcomes, groups = [1, 2, 0, 0, 4, 0], "abaaba"
    assert outcome_advantages(outcomes, groups) == approx([1.5, -0.7071, -0.5, -0.5, 0.7071, -0.5], abs=1e-4)
    assert outcome_advantages(outcomes, groups, by_std=False) == approx([0.75, -1, -0.25, -0.25, 1, -0.25])


@pytest.mark.parametrize("by_std", [True, False])
def test_it_equals_verls_where_rewards_differ(by_std):
    from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

    outcomes, groups = np.random.default_rng(0).random(24), list("abc" * 8)
    stock, _ = compute_grpo_outcome_advantage(
        torch.tensor(outcomes)[:, None], torch.ones(24, 1), np.array(groups), norm_adv_by_std_in_grpo=by_std
    )
    assert outcome_advantages(outcomes, groups, by_std) == approx(stock[:, 0].numpy())


def test_equal_rewards_and_groups_of_one_get_exactly_nothing():
    assert outcome_advantages([10.9] * 7 + [0.1 + 0.2, 0.3, 5], "aaaaaaabbc").tolist() == [0] * 10
    assert credit([{"retrieval": [0.1] * 3}] * 7, "a" * 7) == [[0] * 3] * 7


def test_each_kind_has_its_own_baseline_in_each_group():
    rewards = [
        {"format": [1, 1], "retrieval": [0.9, None]},
        {"format": [0, 1], "retrieval": [None, 0.1]},
        {"format": [1], "retrieval": [0.2]},
        {"format": [1], "retrieval": [0.0]},
    ]
    # Baselines in a: format 0.75, retrieval 0.5. In b: 1 and 0.1.
    expected = [[0.025 + 0.08, 0.025], [-0.075, 0.025 - 0.08], [0.02], [-0.02]]
    assert credit(rewards, "aabb") == [approx(own) for own in expected]


def test_a_kind_that_one_episode_of_a_group_has_is_compared_with_the_batch():
    rewards = [{"retrieval": [1.0]}, {"retrieval": [None]}, {"retrieval": [0.0]}, {"format": [1]}]
    assert credit(rewards, "aabc") == [approx([0.1]), [0], approx([-0.1]), [0]]


def test_gains_and_losses_are_bounded_apart_so_that_neither_dilutes_the_other():
    # The baseline is 1/2, so each action has +-0.1 before the bound.
    rewards = [{"retrieval": [1, 1, 1, 1, 0]}, {"retrieval": [0, 0, 0]}]
    assert credit(rewards, "aa", limit=0.15) == [approx([0.0375] * 4 + [-0.1]), approx([-0.05] * 3)]


def test_credit_lies_on_its_actions_sampled_tokens_alone():
    assert on_tokens([0.5, 2, -1], [1, 0, 3], [1, 0, 0, 1, 1, 0, 1]).tolist() == [0.5, 0, 0, -1, -1, 0, -1]
    assert on_tokens([], [], [0, 0]).tolist() == [0, 0]
    with pytest.raises(ValueError, match="have 2 tokens, but 1"):
        on_tokens([1], [2], [1, 0])


REWARD = st.none() | st.floats(0, 1)
EPISODE = st.tuples(st.sampled_from("abc"), st.floats(-11, 11), st.lists(st.tuples(REWARD, REWARD), max_size=6))


@given(st.lists(EPISODE, min_size=1, max_size=10), st.randoms(), st.floats(0.01, 1))
def test_advantages_are_finite_bounded_and_the_same_in_any_row_order(episodes, rng, limit):
    def advantages(episodes):
        groups, outcomes, actions = zip(*episodes, strict=True)
        rewards = [{kind: [action[i] for action in own] for i, kind in enumerate(WEIGHTS)} for own in actions]
        credits = process_credit(rewards, list(map(len, actions)), groups, WEIGHTS, limit)
        return [[a, *own] for a, own in zip(outcome_advantages(outcomes, groups), credits, strict=True)]

    rows, order = advantages(episodes), rng.sample(range(len(episodes)), len(episodes))
    assert advantages([episodes[i] for i in order]) == [rows[i] for i in order]
    for row in map(np.array, rows):
        assert np.isfinite(row).all()
        assert max(row[1:].clip(min=0).sum(), -row[1:].clip(max=0).sum()) <= limit + 1e-12


def test_bi_level_gae_keeps_a_turn_that_paid_nothing():
    # Turns pay 1, 0 and 4, so at a discount of 1/2 their returns are 2, 2 and 4. Missing the second would give 3 and 4.
    values = [0.5, 1.0, 3.0, 0.0, 1.0]
    advantages = bi_level_gae([1, 0, 4], [2, 1, 2], np.zeros(5), values, gamma=1, lam=1, turn_gamma=0.5)
    assert (advantages + values).tolist() == [2, 2, 2, 4, 4]


def test_bi_level_gae_with_lambda_and_a_penalty_on_a_token():
    # Turn level: A = (0 + 0.5 * 3 - 2) + 0.25 * (8 - 3) = 0.75 and 5, so the returns are 2.75 and 8.
    # First token: (-1 + 2 - 1) + 0.5 * 0.75.
    assert bi_level_gae([0, 8], [2, 1], [-1, 0, 0], [1, 2, 3], 1, 0.5, 0.5).tolist() == [0.375, 0.75, 5]


@given(
    st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=2, max_size=9), st.floats(0, 1), st.floats(0, 1)
)
def test_gae_and_whitening_equal_verls(pairs, gamma, lam):
    from verl.trainer.ppo.core_algos import compute_gae_advantage_return

    rewards, values = torch.tensor(pairs, dtype=torch.float64).T
    white, returns = compute_gae_advantage_return(rewards[None], values[None], torch.ones(1, len(pairs)), gamma, lam)
    ours = gae(rewards.numpy(), values.numpy(), gamma, lam)
    assert ours + values.numpy() == approx(returns[0].numpy(), abs=1e-9)
    assert whitened([ours])[0] == approx(white[0].numpy(), abs=1e-2)


def test_levelling_sets_an_episodes_mean_and_bounds_what_moves_between_its_actions():
    # The first's credits have the mean 0.1 over its tokens, which leaves 0.3 and -0.1. The bound halves those.
    credits = [np.array([0.4, 0.0]), np.array([0.2]), np.array([0.7])]
    shifted = levelled(credits, [[1, 3], [5], [2]], [0.1, 0.3, 0.0], "aab", limit=0.3)
    assert [own.tolist() for own in shifted] == [approx([0.15 - 0.2, -0.05 - 0.2]), [0], [0]]


def test_gigpo_compares_the_steps_that_began_in_one_state_at_whatever_turn():
    # With gamma 1/2 the returns are (2, 4, 8), (-1.5, -1) and, in another group, 5.
    # State s has 2, 4 and -1.5: mean 1.5, sample variance 7.75. State t has 8 and -1.
    rewards, states = [[0, 0, 8], [-1, -1], [5]], ["sst", "st", "s"]
    centred = step_advantages(rewards, states, "aab", gamma=0.5, by_std=False)
    assert [own.tolist() for own in centred] == [[0.5, 2.5, 4.5], [-3, -4.5], [0]]
    scaled = step_advantages(rewards, states, "aab", gamma=0.5)
    assert scaled[1] == approx([-3 / 7.75**0.5, -(0.5**0.5)], abs=1e-5)
