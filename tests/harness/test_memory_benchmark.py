"""The group `memory` and its kin, as lm-eval and `ragen-tasks baselines` score and print them."""

import json
import subprocess

from ragen_tasks.cli import main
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
