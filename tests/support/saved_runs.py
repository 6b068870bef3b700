"""Runs of the real lm-eval, saved as its command saves them."""

import random

from lm_eval.loggers import EvaluationTracker

from ragen_tasks.cli import main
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
