"""A text environment of your own. guess_number.yaml makes it a task."""

import re
from typing import Any

import gymnasium


class GuessNumber(gymnasium.Env[str, str]):
    """Find a secret number from hints of higher and lower."""

    def __init__(self, highest: int = 100) -> None:
        self.highest = highest
        self.action_space = self.observation_space = gymnasium.spaces.Text(100)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)  # seeds np_random, from which all chance must come
        self.secret = int(self.np_random.integers(1, self.highest + 1))
        return f"My number is between 1 and {self.highest}.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not re.fullmatch("[0-9]{1,9}", action):  # a model may write anything
            return "That is not a whole number.", 0.0, False, False, {"valid": False}
        guess = int(action)
        if guess == self.secret:
            return "That is my number.", 1.0, True, False, {"found": True}
        return f"My number is {'higher' if self.secret > guess else 'lower'} than {guess}.", 0.0, False, False, {}
