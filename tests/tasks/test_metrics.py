import itertools
import math
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.episode import StopReason, Transcript, Turn
from ragen_tasks.metrics import coarse_entropy, entropy, instance_scores, pass_at, standardised


def turn(actions="", **fields):
    return Turn(reply="", kept="", well_formed=bool(actions), actions=list(actions), **fields)


def rollout(*turns, stop_reason=StopReason.FINISHED, **fields):
    return Transcript(task="t", instance="i", rollout=0, prompt="", turns=turns, stop_reason=stop_reason, **fields)


def test_every_metric_on_numbers_worked_out_on_paper():
    call = {"prompt_tokens": 100, "reply_tokens": 10, "entropy": 5, "cut": False}
    cut = {"prompt_tokens": 140, "reply_tokens": 30, "entropy": 1, "cut": True}
    rollouts = [
        rollout(turn("UL", reward=4, **call), success=True, metrics={"f1": 1}),
        rollout(turn("U", invalid_actions=3, penalty=-1, **call), turn("L", reward=1, **call), metrics={"f1": 0}),
        rollout(turn("D", **call), turn(**cut), stop_reason=StopReason.CONTEXT_OVERFLOW),
        rollout(turn("R", **call)),
        rollout(turn("UUUU", reward=99), stop_reason=StopReason.FAILED),
    ]
    assert instance_scores(rollouts) == pytest.approx(
        {
            "success_rate": 1 / 4,
            "code_error_rate": 0,
            "pass@2": 1 / 2,
            "pass@4": 1,
            "rollout_entropy": 1.5 * math.log(2),  # the first two act alike, though in other turns
            "mean_return": 5 / 4,
            "reward_std": 2,
            "input_tokens": 640 / 4,
            "response_length": 6 / 4,
            "response_tokens": 80 / 4,
            "peak_context_tokens": (3 * 110 + 170) / 4,
            "token_entropy": 26 / 80,
            "malformed_rate": 1 / 6,
            "invalid_action_rate": 3 / 9,
            "cut_rate": 1 / 6,
            "overflow_rate": 1 / 4,
            "failure_rate": 1 / 5,
            "f1": 1 / 2,
        }
    )


def test_a_count_that_one_turn_lacks_is_left_out():
    assert "response_tokens" not in instance_scores([rollout(turn("U", reply_tokens=3), turn("U"))])
    assert instance_scores([rollout(stop_reason=StopReason.FAILED)]) == {"failure_rate": 1}


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_mean_over_all_draws(wins, k):
    k = min(k, len(wins))
    assert pass_at(k, len(wins), sum(wins)) == pytest.approx(fmean(map(any, itertools.combinations(wins, k))))


def test_entropy_runs_from_zero_to_the_log_of_the_rollouts():
    assert (str(entropy("a" * 16)), entropy(range(16))) == ("0.0", pytest.approx(math.log(16)))


@given(st.lists(st.integers(1, 99), min_size=2, max_size=9), st.integers(1, 9))
def test_top_k_entropy_is_a_lower_bound_and_exact_with_all_tokens(weights, k):
    logprobs = sorted((math.log(weight / sum(weights)) for weight in weights), reverse=True)
    exact = entropy(token for token, weight in enumerate(weights) for _ in range(weight))
    assert coarse_entropy(logprobs[:k]) <= exact + 1e-9
    assert coarse_entropy(logprobs) == pytest.approx(exact)


def test_advantages():
    assert standardised([0, 0, 0, 4]) == pytest.approx([-0.5, -0.5, -0.5, 1.5], rel=1e-5)
    assert (standardised([0.1] * 3), standardised([5])) == ([0] * 3, [0])
