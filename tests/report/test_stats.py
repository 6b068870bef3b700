import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ragen_tasks.results.stats import paired_difference, success_interval


def by_instance(rates):
    return dict(enumerate(rates))


@pytest.mark.parametrize("wins", [0, 256])
def test_an_interval_at_either_end_is_wilsons_over_instances(wins):
    expected = stats.binomtest(wins, 256).proportion_ci(method="wilson")
    assert success_interval([wins / 256] * 256, 4096)[1:] == pytest.approx(expected)


def test_rollouts_narrow_an_interval_only_if_they_are_independent():
    alike = success_interval([0, 1] * 128, 4096)
    assert alike[1:] == pytest.approx(stats.binomtest(128, 256).proportion_ci(method="wilson"))
    independent = success_interval((np.random.default_rng(0).binomial(16, 0.5, 256) / 16).tolist(), 4096)
    assert independent.high - independent.low == pytest.approx((alike.high - alike.low) / 4, rel=0.1)


def test_with_one_rollout_the_test_is_mcnemars():
    first, second = [1] * 30 + [0] * 15 + [1] * 55, [0] * 30 + [1] * 15 + [1] * 55
    difference = paired_difference(by_instance(first), by_instance([*second, 1]))
    assert difference.p == pytest.approx(stats.chi2.sf((30 - 15 - 1) ** 2 / (30 + 15), 1))
    assert (difference.mean, difference.pairs) == (0.15, 100)
    assert paired_difference({"a": 1}, {"b": 1}) is None


@pytest.mark.parametrize("wins", range(1, 9))
def test_a_few_wins_separate_only_where_the_exact_test_does(wins):
    difference = paired_difference(by_instance([1] * wins), by_instance([0] * wins))
    assert difference.separable == (stats.binomtest(wins, wins).pvalue < 0.05)


def test_equal_players_are_tied_and_covered_19_times_in_20():
    rng, separated, covered = np.random.default_rng(0), 0, 0
    for _ in range(600):
        first, second = (rng.binomial(4, rng.beta(1, 2, 128), (2, 128)) / 4).tolist()
        separated += paired_difference(by_instance(first), by_instance(second)).separable
        interval = success_interval(first, 512)
        covered += interval.low <= 1 / 3 <= interval.high
    assert (separated / 600, covered / 600) == pytest.approx((0.05, 0.95), abs=0.025)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 2), min_size=1, max_size=30))
def test_the_interval_leaves_out_zero_just_when_the_test_separates(pairs):
    first, second = (by_instance(wins / 4 for wins in side) for side in zip(*pairs, strict=True))
    there, back = paired_difference(first, second), paired_difference(second, first)
    assert there.separable == (not there.low <= 0 <= there.high)
    assert (there.low, there.high, there.p) == pytest.approx((-back.high, -back.low, back.p))


def test_a_large_difference_in_tokens_has_about_students_interval():
    first, second = np.random.default_rng(0).normal([[9000], [3000]], 200, (2, 32))
    difference = paired_difference(by_instance(first), by_instance(second), most=np.inf)
    assert difference[1:3] == pytest.approx(stats.ttest_rel(first, second).confidence_interval(), abs=2)
