"""What `ragen-tasks check` must find in a user's environment."""

import random

import gymnasium
import numpy as np
import pytest

from ragen_tasks.conformance import check_task
from ragen_tasks.spec import build_spec, load_spec


class Doors(gymnasium.Env):
    """One of two doors wins."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.fault == "seeds random":
            random.seed(seed)
        holder = Doors if self.fault == "shares state" else self
        holder.prize = 0 if self.fault == "one instance" else int(self.np_random.integers(2))
        shown = {
            "one instance": "Choose.",
            "hides its state": "Choose.",
            "colours": f"Room \x1b[41m{seed}\x1b[0m",
            "integers": str(np.array([seed, 1, 2])),
            "floats": str(self.np_random.random(3)),
            "repr": str({"room": np.array([seed, 1])}),
        }
        return shown.get(self.fault, f"Room {seed} of [0, 255]."), {}

    def step(self, action):
        if self.fault == "draws from numpy":
            np.random.random()
        won = action == self.prize
        return "\x1b[2J" if self.fault == "late colours" else "Done.", float(won), True, False, {"success": won}


def failed_checks(monkeypatch, **keys):
    monkeypatch.setitem(gymnasium.registry, "Doors-v0", gymnasium.envs.registration.EnvSpec("Doors-v0", Doors))
    task = {"task": "doors", "env_id": "Doors-v0", "instructions": "Open one.", "actions": {"A": 0, "B": 1}, **keys}
    return [check for check, fault in check_task(build_spec(task, None)) if fault]


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("seeds random", "global random generators"),
        ("draws from numpy", "global random generators"),
        ("shares state", "beside another"),
        ("one instance", "Instances differ"),
        ("colours", "terminal codes"),
        ("late colours", "terminal codes"),
        ("integers", "raw arrays"),
        ("floats", "raw arrays"),
        ("repr", "raw arrays"),
    ],
)
def test_each_fault_fails_its_own_check(monkeypatch, fault, check):
    monkeypatch.setitem(globals(), "THREAD_SAFE", True)  # or one that shares state would be played alone
    failed, *others = failed_checks(monkeypatch, env={"fault": fault})
    assert check in failed and len(others) <= (fault == "shares state")


@pytest.mark.parametrize("fault", [None, "hides its state"])
def test_a_sound_environment_passes_and_few_prompts_get_a_warning(monkeypatch, caplog, fault):
    assert failed_checks(monkeypatch, env={"fault": fault}) == []
    assert ("32 instances have only 1 prompt" in caplog.text) == bool(fault)


@pytest.mark.parametrize(
    ("env_id", "observation", "check"),
    [
        ("CliffWalking-v1", "render", "Instances differ"),
        ("Taxi", "render", "terminal"),
        ("CartPole-v1", "{0}", "arrays"),
    ],
)
def test_gymnasiums_own_environments(monkeypatch, env_id, observation, check):
    env_id = next(name for name in gymnasium.registry if name.startswith(env_id))
    keys = {"success": "terminated", "max_turns": 1, "validation_seeds": [0, 1]}
    [failed] = failed_checks(monkeypatch, env_id=env_id, observation=observation, **keys)
    assert check in failed


@pytest.mark.parametrize(
    ("body", "message"), [("return 'Paris'", "it sent no request"), ("return 1 / 0", "raised ZeroDivisionError")]
)
def test_a_broken_agent_fails_its_own_check(tmp_path, body, message):
    (tmp_path / "agent.py").write_text(f"async def agent(session):\n    {body}\n")
    settings = {"agent": f"{tmp_path}/agent.py:agent", "env": {"validation_size": 2}}
    [fault] = [fault for _, fault in check_task(load_spec("agentic_rag_mini", settings)) if fault]
    assert message in fault
