from collections import Counter
from statistics import fmean

import numpy as np
import pytest

from ragen_tasks.baselines.table import LOST, WON, Table, greedy_plan
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import ROOT, reference_path, reference_rows
from verl_ext.warmup.lessons import play


def taught(name, episodes=60, mistakes=0.0, split="validation", **settings):
    task = load_spec(name, settings).open()
    return play(task, task.instances(split), episodes, mistakes, seed=0)


def actions(transcripts):
    return Counter(action for own in transcripts for turn in own.turns for action in turn.actions)


@pytest.mark.parametrize(
    "name", ["ragen_bandit", "ragen_sokoban_paper", "ragen_frozenlake_noslip", "ragen_webshop_mini", "agentic_rag_mini"]
)
def test_where_chance_plays_no_part_the_teacher_always_wins(name):
    played = taught(name)
    assert all(own.success for own in played) and len({own.instance for own in played}) == 60
    assert all(turn.well_formed and not turn.invalid_actions for own in played for turn in own.turns)


def test_sokobans_teacher_plays_shortest_solutions():
    shortest = {str(row["seed"]): row["optimal_moves"] for row in reference_rows("ragen/sokoban_val.jsonl")}
    assert all(actions([own]).total() == shortest[own.instance] for own in taught("ragen_sokoban_paper"))


def test_on_ice_the_teacher_looks_each_turn_and_comes_near_the_ceiling():
    task = load_spec("ragen_frozenlake", {"max_turns": 10, "max_actions_per_turn": 1}).open()
    instances = task.instances("validation")[:50]
    ceiling = fmean(bounds.ceiling for bounds in task.bounds(instances))
    assert fmean(own.success for own in play(task, instances, 400, 0, seed=0)) == pytest.approx(ceiling, abs=0.06)


def test_a_plan_is_empty_where_too_few_actions_are_left():
    table = Table(np.array([[WON, WON], [LOST, LOST], [2, 3], [WON, LOST]]), np.eye(2))
    assert [greedy_plan(table, left) for left in (0, 1, 2, 9)] == [[], [], [1, 0], [1, 0]]


def test_a_worlds_teacher_pops_only_where_it_may():
    assert actions(taught("agentic_rag_mini")).keys() == {"search", "summary", "backtrack", "conclusion"}
    assert actions(taught("agentic_rag_mini", env={"memory_actions": False})).keys() == {"search", "conclusion"}
    crowded = taught("agentic_rag_mini", env={"hops": [4], "dead_end_rate": 1})  # nine of ten turns are needed
    assert all(own.success for own in crowded)


def test_mistakes_are_early_answers_and_random_moves():
    hasty = taught("agentic_rag_mini", mistakes=1, env={"dead_end_rate": 0})
    assert all(len(own.turns) == 2 and own.success == (own.prompt.count(" of the ") == 1) for own in hasty)
    assert fmean(own.success for own in taught("ragen_bandit", 400, mistakes=1)) == pytest.approx(0.5, abs=0.1)


def test_on_real_questions_the_teacher_searches_for_the_gold_evidence():
    played = taught("agentic_rag_hotpotqa", env={"questions": reference_path("qa/hotpotqa_train_100.json"), "top_k": 1})
    assert all(own.success for own in played) and actions(played).keys() >= {"search", "summary", "backtrack"}


def test_a_task_without_a_solver_is_taught_random_moves_only():
    blackjack = ROOT / "examples/tasks/blackjack.yaml"
    with pytest.raises(InputError, match=r"blackjack has no teacher.*--mistakes 1"):
        taught(blackjack)
    assert actions(taught(blackjack, mistakes=1)).keys() == {"Hit", "Stick"}
