"""Episodes under the real lm-eval: they advance independently, fail alone, and count their tokens."""

import logging
import random
import signal
import threading
import time
from statistics import fmean

import gymnasium
import pytest
import yaml

from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError, ServerError
from support.evaluation import Recorder, evaluate, over_http, random_player
from support.unruly import unruly_task

GO = "<answer>go</answer>"


class Meeting(gymnasium.Env):
    """A step ends only once those of all eight episodes have begun."""

    everyone = threading.Barrier(8)

    def reset(self, *, seed=None, options=None):
        return "Wait.", {}

    def step(self, action):
        self.everyone.wait(timeout=20)
        return "Met.", 1.0, True, False, {"success": True}


class Dawdler(gymnasium.Env):
    """Its steps take a time that no seed decides. It fails if it is used from two threads."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._thread = threading.current_thread()
        return f"Seed {seed}.", {}

    def step(self, action):
        assert threading.current_thread() is self._thread
        time.sleep(0.03 * random.SystemRandom().random())
        draw = self.np_random.random()
        return str(draw), draw, draw < 0.3, False, {"success": draw < 0.1}


class Alarmed(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, action):
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return "Done.", 1.0, True, False, {"success": True}


def task_of(environment, folder, **keys):
    keys = {"task": "own", "env_id": f"{__file__}:{environment}", "instructions": "Go.", "rollouts": 2, **keys}
    (folder / "own.yaml").write_text(yaml.safe_dump(keys))
    return {"task": "own", "include_path": folder}


def test_the_steps_of_a_synchronous_environment_run_at_once(tmp_path):
    scores, _ = evaluate(Recorder(GO), limit=4, **task_of("Meeting", tmp_path))
    assert (scores["success_rate"], scores["failure_rate"]) == (1, 0)


def test_an_environment_that_needs_the_main_thread_is_told_how_to_get_it(tmp_path):
    with pytest.raises(InputError, match="`max_open_envs: 1` and `step_timeout: null`"):
        evaluate(Recorder(GO), **task_of("Alarmed", tmp_path))
    scores, _ = evaluate(Recorder(GO), **task_of("Alarmed", tmp_path, max_open_envs=1, step_timeout=None))
    assert scores["success_rate"] == 1


def test_a_local_backend_gets_the_same_full_batches_whatever_the_timing(tmp_path):
    first, second = Recorder(GO), Recorder(GO)
    played = [evaluate(model, limit=8, **task_of("Dawdler", tmp_path))[1] for model in (first, second)]
    assert played[0] == played[1] and first.batches == second.batches
    open_at = [sum(len(transcript.turns) > turn for transcript in played[0]) for turn in range(5)]
    assert list(map(len, first.batches)) == open_at and open_at[0] == 16 > open_at[-1]


def test_no_episode_waits_for_another_ones_reply():
    """The first reply is held back until another episode has asked for its third."""
    is_first, third_turn, waited = iter([True]), threading.Event(), []

    def policy(body):
        if next(is_first, False):
            waited.append(third_turn.wait(20))
        elif len(body["messages"]) == 5:
            third_turn.set()
        return "no move"

    over_http(policy, model_args="num_concurrent=2", ragen={"rollouts": 1})
    assert waited == [True]


def test_a_server_gives_the_same_episodes_whatever_the_timing():
    def slow_player(body):
        time.sleep(0.02 * random.SystemRandom().random())
        return random_player(body)

    options = {"task": "ragen_frozenlake", "ragen": {"rollouts": 4}}
    assert over_http(slow_player, model_args="num_concurrent=8", **options)[1] == over_http(random_player, **options)[1]


def test_an_environment_that_raises_hangs_or_gives_nan_costs_its_own_episode(tmp_path, caplog):
    faults = {0: "reset raise", 3: "step raise", 4: "step sleep", 5: "step nan", 6: "step exit"}
    unruly_task(tmp_path, faults, step_timeout=1, max_failed_share=0.3)
    scores, transcripts = evaluate(Recorder(GO), "unruly", include_path=tmp_path, limit=None)
    assert {own.instance for own in transcripts if own.stop_reason is StopReason.FAILED} == {"0", "4"}
    assert [scores[name] for name in ("success_rate", "code_error_rate", "failure_rate")] == [15 / 18, 3 / 18, 0.1]
    said = caplog.text + str([f"{own.name}: {own.failure}" for own in transcripts])
    for named in (
        "2 of 20 episodes met an infrastructure error",
        "instance '0', rollout 0: the environment's reset raised ZeroDivisionError",
        "instance '3', rollout 0: the environment's step raised ZeroDivisionError",
        "instance '4', rollout 0: the environment's step gave no answer in 1 s (step_timeout)",
        "instance '5', rollout 0: the environment gave the reward nan",
    ):
        assert named in said


def test_too_many_failures_end_the_run_and_are_named(tmp_path):
    unruly_task(tmp_path, dict.fromkeys([3, 4], "reset raise"))
    with pytest.raises(ServerError, match=r"(?s)2 of 20 episodes failed.*instance '3'"):
        evaluate(Recorder(GO), "unruly", include_path=tmp_path, limit=None)


def test_a_slow_environment_is_not_played_for_a_floor(tmp_path, caplog):
    scores, _ = evaluate(Recorder(GO), limit=8, **task_of("Dawdler", tmp_path, actions=["go"], max_turns=9))
    assert "success_floor" not in scores and "has no floor: its environment is slow" in caplog.text


def test_returns_leave_penalties_out_and_tokens_are_totalled(caplog):
    def policy(body):
        return "no move at all" if len(body["messages"]) == 1 else "<answer>Up</answer>"

    with caplog.at_level(logging.INFO, "lm_eval"):
        scores, transcripts, bodies = over_http(policy, ragen={"rollouts": 1, "max_turns": 2})
    read = sum(len(message["content"].split()) for body in bodies for message in body["messages"])
    assert scores["mean_return"] == pytest.approx(fmean(own.score for own in transcripts) + 0.1)
    assert scores["input_tokens"] == read / 2
    last = sum(own.turns[-1].prompt_tokens for own in transcripts)  # each context extends the one before
    assert scores["uncached_input_tokens"] == pytest.approx(last / 2, rel=0.05)
    tokens = {"input_tokens": read, "uncached_input_tokens": scores["uncached_input_tokens"] * 2, "output_tokens": 10}
    assert scores["record"]["tokens"] == {"calls": 4, **tokens, "uncounted_calls": 0}
    assert f"{read:,} input and 10 output tokens in 4 calls" in caplog.text
