import shutil

import pytest

from ragen_tasks.episode import StopReason, ToolCall, Transcript, Turn
from ragen_tasks.metrics import instance_scores
from ragen_tasks.report.runs import read_runs
from ragen_tasks.results.outcomes import outcome
from ragen_tasks.spec import load_spec
from support.saved_runs import command

TASK = "ragen_sokoban_paper"


def test_an_entry_gives_back_the_transcripts_that_lm_eval_wrote(careless_run, careless_entry):
    evaluated, entered = read_runs([careless_run, careless_entry])
    assert {task: played.transcripts for task, played in entered.tasks.items()} == {
        task: played.transcripts for task, played in evaluated.tasks.items()
    }


def test_a_training_run_by_any_of_its_paths_and_with_bounds_only_for_the_same_prompts(careless_run, tmp_path):
    [evaluated], folder = read_runs([careless_run]), tmp_path / "grpo" / "transcripts"
    episodes = [one for played in evaluated.tasks.values() for one in played.transcripts]
    folder.mkdir(parents=True)
    (folder / "validation_000010.jsonl").write_text("\n".join(one.model_dump_json() for one in episodes))
    (folder / "train_000002.jsonl").write_text(
        "\n".join(one.model_copy(update={"prompt": "Another board"}).model_dump_json() for one in episodes)
    )
    train, validation = read_runs([folder.parent])
    assert (train.stage, validation.stage) == (("grpo", "train", 2), ("grpo", "validation", 10))
    assert validation.tasks[TASK].scores() == evaluated.tasks[TASK].scores()
    assert train.tasks[TASK].mean("success_floor") is None
    assert [run.name for run in read_runs([folder])] == [train.name, validation.name]
    assert [run.name for run in read_runs([folder / "train_000002.jsonl"])] == [train.name]


def test_a_run_without_samples_does_not_cost_the_others(careless_run, tmp_path, caplog):
    [results] = shutil.copytree(careless_run, tmp_path / "runs").rglob("results_*")
    shutil.copy(results, results.with_name("results_2020-01-01T00-00-00.json"))
    assert [run.name for run in read_runs([tmp_path])] == ["tester"]
    assert "2020-01-01T00-00-00.json is left out" in caplog.text


def test_what_is_no_run_is_named_and_other_files_are_kept(careless_run, tmp_path, capsys):
    def refusal(*words):
        assert command("report", *words) == 2
        return capsys.readouterr().err

    out = tmp_path / "notes.html"
    assert "holds no episodes" in refusal(tmp_path, "--out", out)
    assert "does not exist" in refusal(tmp_path / "typo", "--out", out)
    (tmp_path / "train_000001.jsonl").write_text('\n{"task": "t"}')
    assert "train_000001.jsonl, line 2 is not a transcript" in refusal(tmp_path, "--out", out)
    out.write_text("Mine")
    assert "is no page of ragen-tasks" in refusal(careless_run, "--out", out)
    assert out.read_text() == "Mine"
    assert [command("report", careless_run, "--out", tmp_path / "ours.html") for _ in range(2)] == [0, 0]


MOVE, BLANK = {"well_formed": True, "actions": ["Up"]}, {"well_formed": False}


@pytest.mark.parametrize(
    ("turns", "reason", "word"),
    [
        ([BLANK, MOVE], StopReason.TURN_LIMIT, "Out of turns"),
        ([BLANK, BLANK, MOVE], StopReason.TURN_LIMIT, "Malformed replies"),
        ([BLANK, *[{**BLANK, "cut": True}] * 2], StopReason.TURN_LIMIT, "Truncated replies"),
        ([{"well_formed": True}], StopReason.TURN_LIMIT, "Invalid actions"),
        ([BLANK, BLANK, MOVE], StopReason.FINISHED, "Fell into a hole"),
        ([BLANK], StopReason.CONTEXT_OVERFLOW, "Context overflow"),
        ([], StopReason.FAILED, "Infrastructure error"),
    ],
)
def test_reasons_for_failure(turns, reason, word):
    turns = [Turn(reply="", kept="", **turn) for turn in turns]
    lost = Transcript(task="t", instance="0", rollout=0, prompt="", turns=turns, stop_reason=reason)
    assert outcome(lost, type(load_spec("ragen_frozenlake"))) == word


def test_a_saved_run_has_the_metrics_of_its_tools(tmp_path):
    def episode(number, *calls):
        turns = [Turn(reply="Add.", kept="Add.", well_formed=True, calls=[call], actions=["add"]) for call in calls]
        return Transcript(task="sums", instance="0", rollout=number, prompt="1 + 2?", turns=turns)

    def call(a, refused=False, **data):
        return ToolCall(name="add", arguments={"a": a}, data={"result": "Text.", **data}, refused=refused)

    episodes = [episode(0, call(1), call(2, error="raised")), episode(1, call(1), call(3, error="timeout"))]
    episodes.append(episode(2, call(1), call("x", refused=True), call(3, error="raised")))
    (path := tmp_path / "sums.jsonl").write_text("\n".join(one.model_dump_json() for one in episodes))
    scores = {name: own["0"] for name, own in read_runs([path])[0].tasks["sums"].by_metric.items()}
    assert scores == instance_scores(episodes)
    assert (scores["tool_error_rate"], scores["tool_timeout_rate"]) == (2 / 6, 1 / 6)
