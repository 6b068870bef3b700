"""The group `memory` and its kin, as lm-eval and `ragen-tasks baselines` score and print them."""

import json
import subprocess

import pytest

from ragen_tasks.cli import main
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.verify import check_scores
from support import BIN
from support.chat_server import serve
from support.evaluation import evaluate


def test_the_command_prints_a_column_for_each_rule(tmp_path):
    with serve(lambda body: "<answer>unknown</answer>") as server:
        model = ["--model", "local-chat-completions", "--model_args", f"base_url={server.url}"]
        words = [BIN / "lm_eval", *model, "--tasks", "memory_easy,ragen_bandit", "--limit", "1"]
        run = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    rows = [line.split() for line in run.stdout.splitlines()]
    assert ["memory_easy", "full", "window", "mask", "rewrite", "compact", "fold", "stack"] in rows, run.stderr
    assert [len(row) for row in rows if row[:1] == ["uncached_input_tokens"]] == [8]
    assert "|ragen_bandit" in run.stdout and "memory_easy_full" not in run.stdout and len(rows) < 50


def test_the_ceiling_is_played_with_the_models_tokenizer(tiny_gamer, capsys):
    ceilings = []
    for context in (360, 4096):
        keys = {"max_context_tokens": context, "max_turns": 2}
        options = {"model_args": f"pretrained={tiny_gamer}", "device": "cpu", "limit": 1}
        scores, _ = evaluate("hf", "memory_easy_full", ragen=keys, **options)
        capsys.readouterr()
        arguments = ["--tokenizer", str(tiny_gamer), "--set", json.dumps(keys), "--limit=1", "--json"]
        assert main(["baselines", "memory_easy_full", *arguments]) == 0
        assert json.loads(capsys.readouterr().out)[-1]["scores"]["success_rate"] == scores["success_ceiling"]
        ceilings.append(scores["success_ceiling"])
    assert ceilings == [0, 1]


def test_an_entry_may_hold_a_ceiling_that_replay_cannot_find():
    """Replay has no tokenizer. A ceiling that it does find must still agree."""
    claimed = {"success_rate": 0.0, "success_ceiling": 1.0, "success_ceiling_stderr": 0.0}
    check_scores(claimed, {"success_rate": 0.0}, "entry")
    with pytest.raises(InputError, match="success_ceiling"):
        check_scores(claimed, claimed | {"success_ceiling": 0.5}, "entry")
