"""An environment whose rollouts misbehave on request."""

import sys
import time

import gymnasium
import yaml


def spin():
    while True:
        pass


FAULTS = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(0),
    "sleep": lambda: time.sleep(60),
    "spin": spin,
    "nan": lambda: None,
}


class Unruly(gymnasium.Env):
    """`faults` maps the seed of a reset to "reset FAULT" or "step FAULT". Otherwise the first action wins."""

    observation_space = action_space = gymnasium.spaces.Text(100)

    def __init__(self, faults):
        self._faults = faults

    def reset(self, *, seed=None, options=None):
        self._when, _, self._fault = self._faults.get(str(seed), "").partition(" ")
        self._misbehave("reset")
        return "Go.", {}

    def step(self, action):
        self._misbehave("step")
        return "Done.", float("nan") if self._fault == "nan" else 1.0, True, False, {"success": True}

    def _misbehave(self, when):
        if when == self._when:
            FAULTS[self._fault]()


def unruly_task(folder, faults, **keys):
    """The YAML of a task named `unruly`, whose instances are the seeds 0 to 19."""
    env = {"faults": {str(seed): fault for seed, fault in faults.items()}}
    keys |= {"env_id": f"{__file__}:Unruly", "env": env, "validation_seeds": list(range(20)), "instructions": "Go."}
    path = folder / "unruly.yaml"
    path.write_text(yaml.safe_dump({"task": "unruly", "rollouts": 1, **keys}))
    return path
