"""Tasks, flags and results in lm-eval, whatever the backend."""

import json
import logging
import random
import re
from unittest.mock import patch

import pytest

from ragen_tasks.errors import InputError
from ragen_tasks.harness import register
from support import ROOT, write_rows
from support.evaluation import Recorder, evaluate, evaluate_all, over_http, random_answer
from support.policies import sokoban_solver, world_solver


def test_all_live_episodes_go_in_one_batch_a_turn():
    model = Recorder("<answer>Up</answer>")  # wins the second board at once, and never the first
    scores, _ = evaluate(model)
    assert [len(batch) for batch in model.batches] == [32, 16, 16, 16, 16]
    assert (scores["success_rate,none"], scores["success_rate_stderr,none"]) == (0.5, 0.5)
    prompt, kwargs = model.batches[1][0]
    assert prompt.startswith("User: You are playing") and prompt.endswith("\n\nAssistant:")
    assert kwargs["until"] == ["\n\nUser:"]


@pytest.mark.parametrize("gen_kwargs", [{"until": ["</answer>"]}, {"seed": 1}, {"temperature": -1}, {"n": 2}])
def test_gen_kwargs_that_would_spoil_the_score_are_refused(gen_kwargs):
    with pytest.raises(InputError, match="--gen_kwargs"):
        evaluate(Recorder(""), gen_kwargs=gen_kwargs)


def test_reasoning_that_the_template_opened_and_the_model_never_closed_is_no_answer():
    class Prefilling(Recorder):
        def apply_chat_template(self, messages):
            return f"{messages}<think>\n"

    assert evaluate(Prefilling("maybe <answer>Up</answer>"))[0]["success_rate,none"] == 0
    assert evaluate(Prefilling("sure</think><answer>Up</answer>"))[0]["success_rate,none"] == 0.5


def test_settings_under_a_tasks_name_reach_it_alone():
    ragen = {"rollouts": 3, "ragen_sokoban": {"rollouts": 2}, "agentic_rag_mini": {"env": {"top_k": 1}}}
    assert len(evaluate(Recorder(""), ragen=ragen)[1]) == 4
    assert len(evaluate(Recorder(""), "agentic_rag_mini", ragen=ragen)[1]) == 6
    with pytest.raises(InputError, match="unknown key 'ragen_sokobn'"):
        evaluate(Recorder(""), ragen={"ragen_sokobn": {"rollouts": 1}})


def test_unsorted_samples_keep_their_labels_and_the_system_instruction_is_shown():
    options = {"limit": None, "samples": {"ragen_sokoban": [7, 2]}, "system_instruction": "Be brief."}
    scores, _, bodies = over_http(sokoban_solver, ragen={"rollouts": 1}, **options)
    assert [(sample["doc_id"], sample["doc"]["id"]) for sample in scores["samples"]] == [(2, "125"), (7, "130")]
    assert bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_predict_only_gives_transcripts_and_no_score():
    scores, transcripts = evaluate(Recorder(""), predict_only=True)
    assert len(transcripts) == 32
    assert "success_rate,none" not in scores


def test_a_users_task_extends_ours(tmp_path):
    register()  # a second time changes nothing
    yaml = "task: short\nclass: !function ragen_tasks.harness.MultiTurnTask\nextends: ragen_sokoban\nmax_turns: 2"
    (tmp_path / "short.yaml").write_text(yaml)
    _, transcripts = evaluate(Recorder(""), "short", include_path=tmp_path)
    assert {(t.task, len(t.turns)) for t in transcripts} == {("short", 2)}


def test_the_made_up_worlds_are_solved_by_searching_and_backtracking():
    scores, transcripts, _ = over_http(world_solver, task="agentic_rag_mini", limit=None, model_args="num_concurrent=8")
    assert scores["success_rate,none"] == 1
    assert sum(turn.actions == ["backtrack"] for t in transcripts for turn in t.turns) > 30


@pytest.mark.parametrize(
    ("task", "floor", "ceiling"),
    [
        ("ragen_bandit", 0.5, 1),
        ("ragen_sokoban", 0.376, 1),
        ("ragen_sokoban_paper", 0.190, 1),
        ("ragen_frozenlake", 0.309, 0.730),
        ("ragen_frozenlake_paper", 0.212, 0.477),
    ],
)
def test_a_random_policy_scores_the_exact_floor(task, floor, ceiling):
    rng = random.Random(0)
    scores, _ = evaluate(Recorder(lambda prompt: random_answer(prompt, rng)), task, limit=None)
    assert (round(scores["success_floor"], 3), round(scores["success_ceiling"], 3)) == (floor, ceiling)
    # Given the instances, which is tighter than the reported error.
    error = sum(row["success_floor"] * (1 - row["success_floor"]) / 16 for row in scores["samples"]) ** 0.5 / 256
    assert abs(scores["success_rate"] - scores["success_floor"]) < 3 * error < 3.5 * scores["success_rate_stderr"]
    assert (scores["record"]["departures"], scores["malformed_rate"], scores["invalid_action_rate"]) == ({}, 0, 0)
    assert scores["success_rate"] < scores["pass@2"] < scores["pass@16"]


def test_what_cannot_be_computed_is_left_out():
    scores, _ = evaluate(Recorder("No."), ragen={"rollouts": 1})
    rates = ("malformed", "overflow", "failure", "code_error")
    metrics = {name for name in scores["samples"][0]["metrics"] if not name.startswith("success_")}
    assert metrics == {"mean_return", "response_length", *(f"{name}_rate" for name in rates)}
    scores, _ = evaluate(Recorder("No."))
    assert (scores["rollout_entropy"], scores["reward_std"]) == (0, 0)


def test_the_hard_set_is_scored_by_grade_too():
    def solve_short_ones(body):
        plan = sokoban_solver({"messages": body["messages"][:1]}).partition("<answer>")[2].split("<")[0].split("||")
        turn = len(body["messages"]) // 2
        return f"<answer>{'||'.join(plan[10 * turn :])}</answer>" if len(plan) <= 27 else "No."

    scores, _, _ = over_http(solve_short_ones, task="ragen_sokoban_hard", ragen={"rollouts": 1}, limit=8)
    grades = [scores[f"success_rate_{moves}_moves"] for moves in ("18_to_22", "23_to_27", "28_to_32", "33_to_45")]
    assert (scores["success_rate"], grades) == (0.5, [1, 1, 0, 0])


def test_departures_are_announced_and_recorded(caplog):
    caplog.set_level(logging.INFO, "lm_eval.ragen")
    ragen = {"rollouts": 3, "env": {"coordinates": True}, "max_failed_share": 0.5}
    options = {"gen_kwargs": "temperature=1,top_p=0.9", "system_instruction": "Be brief."}
    scores, _ = evaluate(Recorder(""), ragen=ragen, **options)
    assert {key: tuple(change.values()) for key, change in scores["record"]["departures"].items()} == {
        "rollouts": (16, 3),
        "temperature": (0.5, 1),
        "gen_kwargs.top_p": (None, 0.9),
        "env.coordinates": (False, True),
        "limit": (None, 2),
        "system_instruction": (None, "Be brief."),
    }
    assert "ragen_sokoban: 6 episodes, in at most 30 calls." in caplog.text
    assert "rollouts 3, not 16" in caplog.text
    assert "secret" not in json.dumps(scores["config"])


def test_the_task_hash_follows_the_settings():
    hashes = [evaluate(Recorder(""), ragen={"temperature": t})[0]["samples"][0]["doc_hash"] for t in (0.5, 0.5, 1)]
    assert hashes[0] == hashes[1] != hashes[2]


def test_cached_requests_never_replay_old_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path))
    for rollouts in (1, 3):
        assert len(evaluate(Recorder(""), ragen={"rollouts": rollouts}, cache_requests=True)[1]) == 2 * rollouts


def test_any_backend_resumes_and_a_larger_run_reuses_a_smaller_one(tmp_path):
    def run(rollouts, **options):
        model = Recorder(lambda prompt: str(random.SystemRandom().random()))
        ragen = {"rollouts": rollouts, "max_turns": 2}
        _, transcripts = evaluate(model, ragen=ragen, limit=1, use_cache=str(tmp_path / "cache"), **options)
        return [turn.reply for transcript in transcripts for turn in transcript.turns], sum(map(len, model.batches))

    (few, paid), (more, paid_then) = run(2), run(3)
    assert (paid, paid_then, more[:4], len(set(more))) == (4, 2, few, 6)
    assert run(2, fewshot_random_seed=1)[1] == run(2, gen_kwargs="temperature=1")[1] == 4


@pytest.mark.parametrize(
    ("group", "suffix", "rollouts"), [("ragen", "", 16), ("ragen_paper", "_paper", 16), ("ragen_quick", "", 1)]
)
def test_groups(group, suffix, rollouts):
    ragen = {group: {"max_turns": 1}}
    results = evaluate_all(Recorder("<answer>Up</answer>"), [group], ragen)
    members = results["group_subtasks"][group]
    assert members[:3] == [f"ragen_{game}{suffix}" for game in ("bandit", "sokoban", "frozenlake")]
    records = [results["configs"][name]["metadata"]["ragen"] for name in members]
    assert {(record["settings"]["rollouts"], record["settings"]["max_turns"]) for record in records} == {(rollouts, 1)}
    assert ("rollouts" in records[0]["departures"]) == (rollouts == 1)
    for metric in ("success_rate,none", "success_floor,none"):
        total = sum(results["results"][name][metric] for name in members)
        assert results["groups"][group][metric] == pytest.approx(total / len(members))


def test_a_stock_task_in_the_same_run_is_untouched(tmp_path):
    data = write_rows(tmp_path / "sums.jsonl", [{"q": "1+1=", "a": "2"}, {"q": "1+2=", "a": "3"}])
    stock = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["."]},
        "metric_list": [{"metric": "exact_match"}],
    }
    model = Recorder(lambda prompt: "<answer>Up</answer>" if "Sokoban" in prompt else "2")
    results = evaluate_all(model, ["ragen_sokoban", stock], use_cache=str(tmp_path / "cache"))["results"]
    assert (results["ragen_sokoban"]["success_rate,none"], results["sums"]["exact_match,none"]) == (0.5, 0.5)
    assert model.batches[-1][0] == ("1+1=", {"until": ["."]})


def test_a_yaml_needs_no_class_and_finds_its_files_however_it_is_named(tmp_path):
    from lm_eval.config.evaluate_config import EvaluatorConfig

    (tmp_path / "levels.xsb").write_text("#####\n#@$.#\n#####\n")
    (tmp_path / "mine.yaml").write_text("task: mine\nextends: ragen_sokoban\nenv: {levels: levels.xsb}")
    model = Recorder("<answer>Right</answer>")
    assert evaluate(model, "mine", include_path=tmp_path)[0]["success_rate"] == 1
    command_line = EvaluatorConfig(tasks=[str(tmp_path / "mine.yaml")])
    with patch("lm_eval.tasks.TaskManager"):  # it would index every stock task
        command_line.process_tasks()
    assert evaluate_all(model, command_line.tasks)["results"]["mine"]["success_rate,none"] == 1


def test_include_works_and_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "limits").write_text("max_turns: 2")
    (tmp_path / "mine.yaml").write_text("task: mine\nextends: ragen_sokoban\ninclude: limits")
    scores, _ = evaluate(Recorder(""), "mine", include_path=tmp_path, limit=1)
    assert (scores["record"]["settings"]["max_turns"], scores["record"]["departures"].keys()) == (2, {"limit"})
    (tmp_path / "mine.yaml").write_text("task: mine\nextends: ragen_sokoban\nmax_turns: 2\nmax_turns: 3")
    with pytest.raises(InputError, match="line 4 repeats the key 'max_turns'"):
        evaluate(Recorder(""), "mine", include_path=tmp_path)


def test_the_example_tasks():
    def bisect(prompt):
        low = max(map(int, re.findall(r"higher than (\d+)", prompt)), default=0)
        high = min(map(int, re.findall(r"lower than (\d+)", prompt)), default=101)
        return f"<answer>{(low + high) // 2}</answer>"

    options = {"include_path": ROOT / "examples/tasks", "limit": None}
    assert evaluate(Recorder(bisect), "guess_number", {"rollouts": 1}, **options)[0]["success_rate"] == 1
    scores, _ = evaluate(Recorder("<answer>stick</answer>"), "blackjack", {"rollouts": 4}, **options)
    assert scores["success_floor"] < scores["success_rate"] == pytest.approx(0.38, abs=0.05)
    assert scores["reward_std"] > 0  # the dealer's draws differ between rollouts
