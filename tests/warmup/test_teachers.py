import re
from collections import Counter
from statistics import fmean

import numpy as np
import pytest

from ragen_tasks.baselines.table import LOST, WON, Table, greedy_plan
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import ROOT, read_rows, reference_path, reference_rows
from verl_ext.cli import main
from verl_ext.warmup.lessons import play

PUSHES = {"plan", "think", "search", "conclusion"}
HANDBOOK = ROOT / "examples/handbook"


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
    assert actions(taught("agentic_rag_mini")).keys() == PUSHES | {"summary", "backtrack"}
    assert actions(taught("agentic_rag_mini", env={"memory_actions": False})).keys() == PUSHES
    crowded = taught("agentic_rag_mini", env={"hops": [4], "dead_end_rate": 1})  # nine of ten turns are needed
    assert all(own.success for own in crowded)


def test_mistakes_are_early_answers_and_random_moves():
    hasty = taught("agentic_rag_mini", mistakes=1, env={"dead_end_rate": 0})
    assert all(own.metrics["searches"] == 1 and own.success == (own.prompt.count(" of the ") == 1) for own in hasty)
    assert fmean(own.success for own in taught("ragen_bandit", 400, mistakes=1)) == pytest.approx(0.5, abs=0.1)


def words(text):
    return set(re.findall(r"\w+", text.casefold()))


#: All that a teacher says in words of its own.
PHRASING = words(
    "plan think search summary backtrack conclusion answer click yes no "
    "Look up, then what the question names. That search did not help."
)


def assert_all_is_from_the_context(played):
    for transcript in played:
        for number, turn in enumerate(transcript.turns):
            shown = " ".join(message["content"] for message in transcript.context(number))
            assert not words(turn.reply) - words(shown) - PHRASING, transcript.name
        assert transcript.success or transcript.stop_reason is None


@pytest.mark.parametrize(
    ("file", "settings", "least_won"),
    [
        ("hotpotqa_train_100.json", {}, 0.7),
        ("hotpotqa_train_100.json", {"env": {"top_k": 1, "max_result_chars": 300}}, 0.3),
        ("hotpotqa_train_100.json", {"memory": "rewrite", "env": {"objectives": 2}}, 0.4),
        ("2wiki_dev_b_430.jsonl", {"pop_rule": "one", "max_turns": 20, "env": {"objectives": 2}}, 0.3),
        ("musique_train_100.json", {"history": 1}, 0.2),
    ],
)
def test_on_real_questions_the_teacher_writes_only_what_its_context_shows(file, settings, least_won):
    env = {"questions": reference_path(f"qa/{file}"), **settings.get("env", {})}
    played = taught("agentic_rag_hotpotqa", 40, **settings | {"env": env})
    assert_all_is_from_the_context(played)
    assert least_won <= fmean(own.success for own in played) < 1
    assert all(own.metrics["support_recall"] == 1 for own in played if own.success)


@pytest.mark.parametrize("memory", [{}, {"pop_rule": "one"}, {"memory": "rewrite"}, {"history": 1}, {"history": 3}])
def test_under_any_memory_a_worlds_teacher_writes_only_what_its_context_shows(memory):
    for env in ({}, {"objectives": 2, "hops": [1, 2]}):
        played = taught("agentic_rag_mini", 20, max_turns=20, env={"validation_size": 20, **env}, **memory)
        assert_all_is_from_the_context(played)
        assert "history" in memory or all(own.success for own in played)


@pytest.mark.parametrize("memory", ["stack", "rewrite"])
@pytest.mark.parametrize("name", ["agentic_rag_mini", "ragen_sokoban"])
def test_the_teachers_win_by_native_calls_too(name, memory):
    played = taught(name, 12, format="tool_calls", memory=memory, max_turns=12)
    assert all(own.success and own.turns[0].written_calls for own in played)
    assert any(turn.popped for own in played for turn in own.turns) == (memory == "stack")


def test_the_shopper_searches_only_for_what_the_instruction_says():
    played = taught("ragen_webshop_mini", 20, max_actions_per_turn=1, max_turns=10)
    assert_all_is_from_the_context(played)
    assert all(own.success for own in played)


def test_episodes_that_cannot_be_won_from_the_context_are_left_out_and_counted(tmp_path, capsys):
    (tmp_path / "questions.csv").write_text(
        "question,answer\nIn which year did Harrow Station open?,1987\n"
        "Where does the person who runs the kitchen come from?,Lagos\n"
        "Who built Harrow Station?,Nansen\nHow many people does Harrow Station house in summer?,87\n"
    )
    task, out = tmp_path / "task.yaml", tmp_path / "episodes.jsonl"
    env = f"{{train_questions: questions.csv, corpus: {HANDBOOK / 'documents'}, top_k: 2}}"
    task.write_text(f"task: mine\nextends: agentic_rag_mini\nenv: {env}")
    assert main(["warmup", str(task), "--write-episodes", str(out)]) == 0
    assert re.search(r"won 50.0% of 4 episodes.\n.*2 are left out", capsys.readouterr().out)
    last_replies = {row["instance"]: row["completion"][0]["content"] for row in read_rows(out)}
    assert sorted(last_replies.values()) == [f"<conclusion> {answer}</conclusion>" for answer in ("1987", "Lagos")]

    task.write_text(task.read_text().replace("top_k: 2", "mode: no_retrieval"))
    assert main(["warmup", str(task), "--write-episodes", str(tmp_path / "none.jsonl")]) == 2
    assert "could win none of 4 episodes" in capsys.readouterr().err


def test_a_task_without_a_solver_is_taught_random_moves_only():
    blackjack = ROOT / "examples/tasks/blackjack.yaml"
    with pytest.raises(InputError, match=r"blackjack has no teacher.*--mistakes 1"):
        taught(blackjack)
    assert actions(taught(blackjack, mistakes=1)).keys() == {"Hit", "Stick"}
