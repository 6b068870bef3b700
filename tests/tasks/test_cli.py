import io
import json
import subprocess

import pytest

from ragen_tasks.cli import main
from ragen_tasks.spec import shipped_tasks
from support import BIN


def test_list_from_the_installed_command(tmp_path):
    lines = subprocess.check_output([BIN / "ragen-tasks", "list"], cwd=tmp_path, text=True).splitlines()
    assert {line.split()[0] for line in lines if line} > {*shipped_tasks(), "ragen", "ragen_paper", "ragen_quick"}


@pytest.mark.parametrize(
    ("arguments", "typed", "ending"),
    [
        ("ragen_sokoban", "jump\ndown, left up", "Success. Turns: 2. Score: 10.6."),
        ("ragen_sokoban --instance 1", "<think>Easy.</think><answer>Up</answer>", "Success. Turns: 1. Score: 10.9."),
        ("ragen_bandit", "phoenix", "No success. Turns: 1. Score: 0.1."),
        ("agentic_rag_mini", "<conclusion>Nobody</conclusion>", "No success. Turns: 1. Score: 0."),
        ("ragen_frozenlake", "", "Stopped."),
    ],
)
def test_play(monkeypatch, capsys, arguments, typed, ending):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert main(["play", *arguments.split()]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == ending


def test_baselines_as_json_and_as_a_table(capsys, tmp_path):
    main(["baselines", "ragen_sokoban", "--set", '{"max_actions": 10}', "--json"])
    random, blind, best = (row["scores"]["success_rate"] for row in json.loads(capsys.readouterr().out))
    assert round(random, 3) == 0.19 < blind < best == 1
    (tmp_path / "mine.yaml").write_text("task: mine\nextends: agentic_rag_mini\nenv: {questions: absent.csv}")
    assert main(["baselines", str(tmp_path / "mine.yaml"), "ragen_bandit"]) == 2
    table, errors = capsys.readouterr()
    assert table.splitlines()[1].split() == ["ragen_bandit", "random", "50.0%", "exact"]
    assert "absent.csv" in errors


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ("extends: ragen_frozenlake\nenv: {grip: 0.5}", 0, "mine is ready"),
        ("extends: ragen_frozenlake\nenv: {slipery: no}", 2, "env: unknown key 'slipery'. Did you mean 'slippery'?"),
        ("extend: ragen_frozenlake", 2, "Is 'extend' meant?"),
        ("extends: ragen_sokoban\nenv: {levels: none.xsb}", 2, "none.xsb: No such file"),
        ("extends: ragen_frozenlake\ngenerator: {size: 2}\ntrain_size: 60", 1, "FAILED  Training instances"),
    ],
)
def test_check(tmp_path, capsys, keys, status, message):
    (tmp_path / "mine.yaml").write_text(f"task: mine\n{keys}")
    assert main(["check", str(tmp_path / "mine.yaml")]) == status
    assert message in "".join(capsys.readouterr())
