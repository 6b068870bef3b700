"""Environments that raise, exit or hang, in the agent loop and without Ray."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import ray
import yaml
from transformers import AutoTokenizer

from support import ROOT
from support.verl_runs import compose_config
from verl_ext.trainer.monitoring import heartbeat
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop


def test_a_fault_costs_its_own_episode_and_no_other(tiny_agent, tmp_path):
    faults = {"1": "step raise", "2": "step exit", "3": "step sleep", "5": "step spin", "6": "reset sleep"}
    task = {"task": "unruly", "env_id": f"{ROOT}/tests/support/unruly.py:Unruly", "instructions": "Play."}
    (tmp_path / "task.yaml").write_text(yaml.dump({**task, "env": {"faults": faults}}))
    config = compose_config("+ext=starpo", "ext.device=cpu", f"ext.tasks=[{tmp_path}/task.yaml]", "ext.hang_seconds=1")
    tokenizer = AutoTokenizer.from_pretrained(tiny_agent)

    async def generate(request_id, prompt_ids, sampling_params):
        ids = tokenizer.encode("<answer>go</answer>")
        return SimpleNamespace(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="stop", extra_fields={})

    async def play(seed):
        loop = EpisodeLoop(SimpleNamespace(config=config), SimpleNamespace(generate=generate), tokenizer)
        instance = json.dumps({"id": str(seed), "seed": seed})
        return await loop.run({}, data_source="unruly", instance=instance, index=seed, session_id=0, global_steps=1)

    async def play_all():
        return await asyncio.gather(*map(play, range(8)))

    rows = asyncio.run(play_all())
    late = "the environment's {} gave no answer in 1 s (step_timeout)".format
    failures = {seed: row.record.failure for seed, row in enumerate(rows) if row.record.failure}
    assert "division by zero" in rows[1].record.transcript.failure and "SystemExit" in rows[2].record.transcript.failure
    assert failures == {3: late("step"), 5: late("step"), 6: late("reset")}
    assert [row.reward_score for row in rows] == [1, 0, 0, 0, 1, 0, 0, 1]


def test_a_worker_that_never_answers_stops_the_run(monkeypatch):
    def get(pings, timeout):
        if pings:
            raise ray.exceptions.GetTimeoutError

    clock = iter([10, 10, 100, 5000])
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(ray, "get", get)
    beat = heartbeat.Heartbeat([SimpleNamespace(__ray_ready__=SimpleNamespace(remote=object))], hang_seconds=5)
    beat.check()
    beat.check()
    with pytest.raises(RuntimeError, match="has not answered for 4990 s"):
        beat.check()
