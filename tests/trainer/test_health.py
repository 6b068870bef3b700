from functools import cache

import pytest

from support.verl_runs import compose_config
from verl_ext.config.view import RunConfig
from verl_ext.trainer.monitoring.health import Health, gap_warning

STEADY = {"reward_std": 2.0, "token_entropy": 1.0, "grad_norm": 0.5, "searches_per_episode": 1, "success_rate": 0.3}


@cache
def settings(*overrides):
    return RunConfig(compose_config("+ext=starpo", "ext.device=cpu", *overrides))


def warnings(*stretches):
    """By step. Each stretch is a number of steps, and how their metrics differ. The state is stored after each step."""
    health, found = Health(), {}
    steps = [STEADY | changes for count, changes in stretches for _ in range(count)]
    for number, step in enumerate(steps, 1):
        if new := health.observe({f"ext/{name}": value for name, value in step.items()}, settings()):
            found[number] = " ".join(new)
        health = Health.model_validate_json(health.model_dump_json())
    return found


def test_ordinary_ups_and_downs_give_no_warning():
    dip = {"reward_std": 0, "token_entropy": 0.2, "grad_norm": 0, "searches_per_episode": 0}
    assert warnings((12, {}), (2, dip), (30, {"grad_norm": 4.0, "reward_std": 0.5})) == {}


@pytest.mark.parametrize(
    ("changes", "step", "said"),
    [
        ({"reward_std": 0.1}, 35, "from 2 at the start to 0.1. With 30% success, an instance's rollouts now act alike"),
        ({"reward_std": 0.1, "success_rate": 0.99}, 35, "the instances are solved"),
        ({"token_entropy": 0.01}, 35, "entropy has collapsed, from 1 at the start to 0.01"),
        ({"grad_norm": 6.0}, 31, "spiked to 6, from a median of 0.5"),
        ({"grad_norm": float("nan")}, 31, "gradient norm is nan"),
        ({"searches_per_episode": 0, "malformed_rate": 0.8}, 33, "80% of the replies hold no action"),
        ({"searches_per_episode": 0}, 33, "answers without looking"),
    ],
)
def test_each_sign_is_reported_once_with_its_cause(changes, step, said):
    found = warnings((30, {}), (8, changes))
    assert list(found) == [step] and said in found[step]


def test_a_sign_that_returns_is_reported_again():
    none = {"searches_per_episode": 0}
    assert list(warnings((5, none), (1, {}), (3, none))) == [3, 9]


BF16 = ("ext.device=cuda",)


@pytest.mark.parametrize(
    ("overrides", "largest", "before", "after", "said"),
    [
        ((), 9e-4, 1e-5, 1e-5, None),
        (BF16, 0.32, 0.03, 0.03, None),
        ((), 0.32, 0.03, 0.03, "largest gap is 0.32 nats, where fp32 explains 0.001"),
        (BF16, 3, 0.03, 0.3, "opens after a pop"),
        (BF16, 3, 0.3, 0.3, "before any pop"),
        (("ext.pop_mask=off",), 3, 0, 0.3, "ext.pop_mask=off"),
        ((*BF16, "actor_rollout_ref.rollout.top_p=0.5"), 3, 0.3, 0.3, "after top_p"),
    ],
)
def test_the_gap_is_held_against_what_the_dtype_explains(overrides, largest, before, after, said):
    gaps = {"max": largest, "mean_before_pop": before, "mean_after_pop": after}
    warning = gap_warning({f"ext/logprob_gap_{name}": gap for name, gap in gaps.items()}, settings(*overrides))
    assert said in warning if said else warning is None


def test_a_gap_that_lasts_or_moves_the_mean_stops_the_run_unless_it_is_meant():
    outlier, shifted = ({"logprob_gap_max": 0.5, "logprob_gap_mean_after_pop": mean} for mean in (1e-5, 0.01))
    assert list(warnings((1, outlier), (1, {"logprob_gap_max": 0}), (1, outlier))) == [1, 3]
    for stretch in ((2, outlier), (1, shifted)):
        with pytest.raises(RuntimeError, match=r"disagree.*ext\.max_gap"):
            warnings(stretch)
    metrics = {f"ext/{name}": value for name, value in shifted.items()}
    assert Health().observe(metrics, settings("ext.max_gap=0.02")) == []
    assert len(Health().observe(metrics, settings("ext.pop_mask=off"))) == 1
