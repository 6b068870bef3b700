"""Runs of the real lm-eval, saved as its command saves them."""

import random

from lm_eval.loggers import EvaluationTracker

from ragen_tasks.cli import main
from support import write_rows
from support.chat_server import serve
from support.evaluation import evaluate_all, random_player

API_KEY = "sk-not-for-the-public"
SCRIPT = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'><!--"


def save_run(folder, policy, task, ragen=None, model_args="model=tester", limit=None, **options):
    """`policy` answers behind a chat API. There is one rollout unless `ragen` says otherwise."""
    tracker = EvaluationTracker(output_path=str(folder))
    with serve(policy) as server:
        arguments = f"base_url={server.url},api_key={API_KEY},{model_args}"
        options |= {"model_args": arguments, "evaluation_tracker": tracker, "limit": limit}
        results = evaluate_all("local-chat-completions", task.split(","), {"rollouts": 1, **(ragen or {})}, **options)
    results["config"]["model_args"] = arguments  # with the key, as earlier releases left it
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    for name, rows in samples.items():
        tracker.save_results_samples(name, rows)
    return folder


def careless_player(body):
    """Plays at random, with markup in its reasoning, and sometimes gives no answer."""
    return (
        SCRIPT if random.Random(-body["seed"] - 1).random() < 0.1 else f"<think>{SCRIPT}</think>{random_player(body)}"
    )


def command(*words):
    """The exit status of `ragen-tasks`."""
    return main(list(map(str, words)))


def lines_of(path, *episodes):
    """A file of transcripts. Each episode is its fields, and any `training`."""
    usual = {"task": "own", "rollout": 0, "prompt": "Go.", "stop_reason": "finished"}
    turn = {"reply": "a", "kept": "a", "well_formed": True, "actions": ["a"]}
    rows = [usual | own | {"turns": [turn | one for one in own.get("turns", [{}, {}])]} for own in episodes]
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, rows)


def with_results(path, **results):
    """A file of transcripts, given for each instance a letter a rollout: Won, Lost, or Failed."""
    endings = {"W": {"success": True}, "L": {}, "F": {"stop_reason": "failed", "failure": "HTTP 500"}}
    rollouts = [(key, number, letter) for key, letters in results.items() for number, letter in enumerate(letters)]
    return lines_of(path, *({"instance": key, "rollout": n, **endings[letter]} for key, n, letter in rollouts))
