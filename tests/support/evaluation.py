"""Running the real lm-eval in this process."""

import random
import re
from unittest.mock import patch

import lm_eval
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from ragen_tasks.episode import Transcript
from support.chat_server import serve


def evaluate_all(model, tasks, ragen=None, include_path=None, limit=2, **options):
    """lm-eval's whole results."""
    metadata = {"ragen": ragen or {}, "api_key": "secret"}
    manager = TaskManager(include_defaults=False, include_path=include_path, metadata=metadata)
    # These run pip and git, which takes seconds.
    with patch("lm_eval.evaluator.add_env_info"), patch("lm_eval.evaluator.get_git_commit_hash"):
        return lm_eval.simple_evaluate(model=model, tasks=tasks, task_manager=manager, limit=limit, **options)


def evaluate(model, task="ragen_sokoban", *args, **options):
    """One task's scores (also under their bare names), config, record and samples; and its transcripts."""
    results = evaluate_all(model, [task], *args, **options)
    samples, config, scores = results["samples"][task], results["configs"][task], results["results"][task]
    transcripts = [Transcript.model_validate_json(text) for sample in samples for text in sample["filtered_resps"]]
    bare = {name.removesuffix(",none"): score for name, score in scores.items()}
    return {**scores, **bare, "config": config, "record": config["metadata"]["ragen"], "samples": samples}, transcripts


def over_http(policy, model="local-chat-completions", model_args="", **options):
    with serve(policy) as server:
        return *evaluate(model, model_args=f"base_url={server.url},{model_args}", **options), server.bodies


def random_answer(prompt, rng):
    """As many uniformly random actions as the prompt allows."""
    actions = re.search(r"Actions: (.*)\.", prompt)[1].split(", ")
    allowed = re.findall(r"(?:up to (\d+) actions|one action), inside", prompt)[-1] or 1
    return f"<answer>{' || '.join(rng.choices(actions, k=int(allowed)))}</answer>"


def random_player(body):
    """A server's policy that draws from the request's seed."""
    return random_answer("\n".join(message["content"] for message in body["messages"]), random.Random(body["seed"]))


class Recorder(LM):
    """A backend with no tokenizer and no chat template. `reply` is a text, or a function of the prompt."""

    loglikelihood = loglikelihood_rolling = None

    def __init__(self, reply):
        super().__init__()
        self.reply, self.batches = reply, []

    def generate_until(self, requests):
        self.batches.append([request.args for request in requests])
        return [self.reply(request.args[0]) if callable(self.reply) else self.reply for request in requests]
