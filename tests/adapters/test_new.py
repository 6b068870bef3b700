"""`ragen-tasks new`."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from ragen_tasks import load_task
from ragen_tasks.cli import main
from ragen_tasks.new_task import sorts


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def play(sort, *replies):
    assert main(["new", sort]) == 0
    task = load_task(f"tasks/my_{sort}/my_{sort}.yaml")
    episode = task.start(task.instances("validation")[0])
    for reply in replies:
        episode.step(reply)
    assert episode.done and task.instances("train")
    return episode.transcript


@pytest.mark.parametrize("sort", sorted(set(sorts()) - {"openenv"}))  # test_openenv.py has its server
def test_each_sort_passes_the_check(sort, capsys, monkeypatch):
    monkeypatch.setattr("ragen_tasks.conformance.SAMPLE", 2)
    monkeypatch.setattr("ragen_tasks.conformance.VARIETY_SAMPLE", 4)
    if sort in ("gem", "textarena") and not find_spec(sort):
        pytest.skip("run scripts/adapter-libraries for GEM and TextArena")
    assert main(["new", sort, "no"]) == 0
    assert "ragen-tasks check tasks/no/no.yaml" in capsys.readouterr().out
    assert main(["check", "tasks/no/no.yaml", "--set", '{"max_turns": 5}']) == 0
    assert capsys.readouterr().out.endswith("no is ready for lm_eval.\n")


def test_the_game_can_be_won():
    transcript = play("game", "<answer>harbor</answer>", "<answer>Harbour</answer>")
    assert "It starts with: h" in transcript.turns[0].observation
    assert (transcript.success, transcript.score) == (True, 0.5)


def test_the_questions_can_be_answered_from_the_corpus():
    transcript = play("questions", "<search>Kestrel</search>", "<conclusion>Tomas Reed</conclusion>")
    assert "Tomas Reed" in transcript.turns[0].observation and transcript.success


def test_a_question_in_both_files_fails_the_check(capsys):
    main(["new", "questions", "-o", "here"])
    with Path("here/train.csv").open("a") as file:
        file.write(Path("here/test.csv").read_text().splitlines()[1])
    assert main(["check", "here/my_questions.yaml"]) == 1
    assert "training instance 4 is in both" in capsys.readouterr().out


def test_the_tool_gives_the_answer():
    call = '<tool_call>{"name": "days_between", "arguments": {"first": "1999-03-14", "last": "2004-11-02"}}</tool_call>'
    transcript = play("tools", call, "2060")
    assert transcript.turns[0].observation == "2060" and transcript.success


@pytest.mark.parametrize(("answer", "score"), [("10,000", 1), ("10280", 0.5), ("long", 0)])
def test_the_outcome_scores_an_estimate(answer, score):
    transcript = play("outcome", f"<answer>{answer}</answer>")
    assert "Give a number of minutes." in transcript.prompt and transcript.score == score


def test_nothing_is_overwritten(capsys):
    main(["new", "game", "-o", "here"])
    Path("here/game.py").write_text("mine")
    assert main(["new", "game", "-o", "here"]) == 2
    assert "here is in use" in capsys.readouterr().err and Path("here/game.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["../up", "a: b", "ragen_sokoban", "ragen"])
def test_a_name_that_cannot_work_is_refused(name):
    assert main(["new", "game", name]) == 2
    assert not list(Path().iterdir())


def test_without_a_sort_it_lists_them(capsys):
    assert main(["new"]) == 0
    assert "A built-in task with other settings." in capsys.readouterr().out
