"""The two-armed bandit of the RAGEN benchmark."""

from typing import Any

import numpy as np
from pydantic import model_validator

from ragen_tasks.envs.games.words import WordEnv, Words
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings, key

LOW_REWARD, HIGH_REWARD, HIGH_CHANCE = 0.1, 1.0, 0.25


class Arms(Settings):
    """The keys under `env`."""

    low_arm: str = key("The arm that gives 0.1 for certain", default="Phoenix", min_length=1, max_length=100)
    high_arm: str = key("The one that gives 0.25 on average", default="Dragon", min_length=1, max_length=100)

    @model_validator(mode="after")
    def _be_two_words(self) -> "Arms":
        Words([self.low_arm, self.high_arm])
        return self

    def instance(self, rng: np.random.Generator) -> dict[str, Any]:
        """The arms in the order that one draw gives."""
        order = [self.low_arm, self.high_arm] if rng.random() < 0.5 else [self.high_arm, self.low_arm]
        return {"arms": order, "low_arm": self.low_arm, "high_arm": self.high_arm}


class BanditEnv(WordEnv):
    """Choose between two arms that are known only by name.

    Actions: the name of an arm.

    Observation: both names, in the instance's order.

    Rewards: the low arm pays 0.1. The high arm pays 1 a quarter of the time, else 0.

    Ending: after one pull. Choosing the high arm sets `info["success"]`, whatever it pays.

    Reset: `options={"instance": {"arms": [...], "low_arm": ..., "high_arm": ...}}` fixes the names and their order.
    Otherwise the seed orders them. The seed always decides what the high arm pays, as in the reference.
    """

    def __init__(self, low_arm: str = "Phoenix", high_arm: str = "Dragon", render_mode: str | None = None) -> None:
        self._arms = Arms.parse({"low_arm": low_arm, "high_arm": high_arm}, "Bandit")
        super().__init__([low_arm, high_arm], low_arm + high_arm, render_mode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = self._arms.instance(self.np_random)
        instance = self._instance(options, *drawn) or drawn
        if sorted(instance["arms"]) != sorted([instance["low_arm"], instance["high_arm"]]):
            raise InputError(f"A Bandit instance's `arms` must be its low_arm and high_arm, not {instance['arms']}.")
        if self.action_space.words != tuple(instance["arms"]):
            self.action_space = Words(instance["arms"])
        self._high_arm = instance["high_arm"]
        self._high_reward = HIGH_REWARD if self.np_random.random() < HIGH_CHANCE else 0.0
        return self.render(), {"success": False}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        arm = self._word(action)
        success = arm == self._high_arm
        reward = self._high_reward if success else LOW_REWARD
        return f"{arm} paid {reward:g}.", reward, True, False, {"success": success, "effective": True}

    def render(self) -> Any:
        return f"The arms are named {' and '.join(self.action_space.words)}."
