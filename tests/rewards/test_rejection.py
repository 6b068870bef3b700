import pytest
from pytest import approx

from verl_ext.algorithms import rejection

# Success rates of 1, 1/2, 1/4 and 0.
REWARDS = [1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0]
GROUPS = "aaaabbbbccccdddd"


def test_the_scores_of_groups():
    assert rejection.upper_bound(REWARDS, GROUPS, k=1)[::4] == approx([1, 1, 0.25 + 3**0.5 / 4, 0])
    assert rejection.upper_bound(REWARDS, GROUPS, k=2)[4] == approx(1.5)
    assert rejection.spread(REWARDS, GROUPS)[::4] == approx([0, 3**-0.5, 0.5, 0])


def test_the_papers_score_ranks_single_episodes_and_drops_the_negative_examples():
    scores = rejection.trajectory_score(REWARDS, GROUPS)
    assert scores[3:12] == approx([1, 0.75, 0.5, 0.75, 0.5, 0.25, 0.25, 0.25, 0.25 + 3 / 16])
    assert rejection.best_episodes(scores, GROUPS, 6).nonzero()[0].tolist() == [0, 1, 2, 3, 4, 6]


def test_information_is_spread_in_outcome_and_then_process_credit():
    credited = [False] * 15 + [True]
    assert rejection.information(REWARDS, credited, GROUPS)[::4].tolist() == [0, 2, 2, 1]


@pytest.mark.parametrize(("p", "count"), [(0.005, 0), (0.5, 1), (0.505, 1), (0.52, 2), (0.9, 3), (1, 3)])
def test_top_p_is_the_shortest_prefix_that_reaches_its_share(p, count):
    assert rejection.top_p_count([0.2, 0.2, 0.5, 0, 0.3], "aabcd", p) == count


def test_top_p_of_a_batch_without_spread_is_empty():
    assert rejection.top_p_count([0, 0], "ab", 0.9) == 0


def test_ties_go_by_name_and_not_by_position():
    assert rejection.best_groups([[0, 0, 0]], "cab", 2).tolist() == [False, True, True]
    assert rejection.best_episodes([0, 0, 0], "cab", 1).tolist() == [False, True, False]


@pytest.mark.parametrize(("count", "size", "whole"), [(0, 4, 4), (4, 4, 4), (4.1, 4, 8), (0.07 * 100, 1, 7)])
def test_whole_batches(count, size, whole):
    assert rejection.whole_batches(count, size) == whole


@pytest.mark.parametrize(("p", "count"), [(0.01, 1), (0.42, 1), (0.43, 2), (0.69, 3), (0.9, 4), (1, 4)])
def test_softmax_top_p_counts_groups_without_spread_too(p, count):
    # e, e^0.5, 1 and 1 add up to 6.367, so the shares reach 0.427, 0.686, 0.843 and 1.
    assert rejection.softmax_top_p_count([0, 0.5, 0.5, 1, 0], "abbcd", p) == count
