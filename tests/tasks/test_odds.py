import itertools
from functools import cache
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragen_tasks.baselines.table import LOST, START, WON, Table, at_random, optimal
from ragen_tasks.spec import load_spec
from support import reference_path, reference_rows
from support.policies import reply_with, step_together


def table_of(task, instance):
    env = task.make_env()
    env.reset(options={"instance": instance})
    return task.table(env)


def baselines(name, limit=None, **changes):
    task = load_spec(name, changes).open()
    return task, {baseline.name: baseline for baseline in task.baselines(task.instances("validation")[:limit])}


@pytest.mark.parametrize(
    ("name", "file"), [("ragen_frozenlake_paper", "frozenlake_val"), ("ragen_frozenlake_ragen2", "frozenlake_val_2026")]
)
def test_each_maps_chances_equal_the_references(name, file):
    rows = reference_rows(f"ragen/{file}.jsonl")
    task = load_spec(name, {"max_actions_per_turn": 5}).open()
    floors, ceilings = zip(*task.bounds(rows), strict=True)
    assert floors == pytest.approx([row["p_random_10"] for row in rows], abs=1e-8)
    assert ceilings == pytest.approx([row["p_5turns_5per_10total"] for row in rows], abs=1e-8)
    closed_loop = [optimal(table_of(task, row), turns=10, per_turn=1, actions=10) for row in rows]
    assert closed_loop == pytest.approx([row["p_closed_loop_10"] for row in rows], abs=1e-8)


@pytest.mark.parametrize("name", ["sokoban_val", "sokoban_larger_val"])
def test_a_board_can_be_won_just_from_its_optimal_length(name):
    task = load_spec("ragen_sokoban", {"max_turns": 12, "max_actions_per_turn": 1}).open()
    for row in reference_rows(f"ragen/{name}.jsonl"):
        table, moves = table_of(task, row), row["optimal_moves"]
        assert (optimal(table, moves, 1, moves - 1), optimal(table, moves, 1, moves)) == (0, 1)


def test_chances_worked_out_on_paper():
    # From the start, the first action wins and the second stays. A third of the time they are swapped.
    table = Table(np.array([[WON, WON], [LOST, LOST], [WON, START]]), np.array([[2, 1], [1, 2]]) / 3)
    assert at_random(table, 2) == pytest.approx(3 / 4)
    assert optimal(table, turns=1, per_turn=2, actions=2) == pytest.approx(8 / 9)
    assert optimal(table, turns=1, per_turn=40, actions=40) is None


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(2, 5), st.integers(1, 8))
def test_the_pruned_search_equals_trying_every_plan(seed, turns, per_turn, actions):
    rng = np.random.default_rng(seed)
    moves = np.vstack([[WON] * 2, [LOST] * 2, rng.integers(0, 8, (6, 2))])
    table, actions = Table(moves, rng.dirichlet([1, 1], 2)), min(actions, turns * per_turn)

    @cache
    def value(turns, left):
        best = table.won
        for length in range(1, min(per_turn, left) + 1 if turns else 0):
            for plan in itertools.product(range(2), repeat=length):
                worth = value(turns - 1, left - length)
                for action in plan:
                    worth = worth[moves] @ table.slips[action]
                best = np.maximum(best, worth)
        return best

    assert optimal(table, turns, per_turn, actions) == pytest.approx(value(turns, actions)[START], abs=1e-9)


def test_the_blind_plan_scores_what_it_claims_when_it_is_played():
    task, found = baselines("ragen_sokoban_paper")
    plan = found["best blind"].method.rpartition(": ")[2].split()
    episodes = [task.start(instance, 0) for instance in task.instances("validation")]
    for half in (plan[:5], plan[5:]):
        live = [episode for episode in episodes if not episode.done]
        step_together(live, [reply_with(half)] * len(live))
    claimed = found["best blind"].scores["success_rate"]
    assert claimed == fmean(episode.transcript.success for episode in episodes) >= 82 / 256  # the best one known before


def test_luck_cannot_pass_the_hard_set():
    random, blind, best = (baseline.scores["success_rate"] for baseline in baselines("ragen_sokoban_hard")[1].values())
    assert random < blind < 0.05
    assert best == 1


def test_levels_too_large_to_solve_are_sampled_and_claim_no_ceiling():
    levels = reference_path("boxoban/unfiltered-test-000.txt")
    task, found = baselines("ragen_sokoban", 4, env={"levels": levels}, max_turns=8)
    assert (found["optimal"].scores, found["random"].method) == ({}, "32 plays an instance")
    assert {pair.ceiling for pair in task.bounds(task.instances("validation")[:4])} == {None}
