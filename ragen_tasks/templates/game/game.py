"""The environment. Each episode gets a new one."""

from typing import Any

import gymnasium


class Anagram(gymnasium.Env[str, str]):
    """Each wrong guess reveals one more letter, and lowers the reward."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)  # seeds self.np_random, from which all randomness must come
        self.word: str = (options or {})["word"]
        self.letters = " ".join(self.np_random.permutation(list(self.word)))
        self.hints = 0
        return f"Letters: {self.letters}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Gives the observation, the reward, whether the game has ended, whether it was truncated, and `info`."""
        if action.lower() == self.word:
            return "Correct.", 1 / (1 + self.hints), True, False, {"success": True}
        self.hints += 1
        return f"Letters: {self.letters}\nIt starts with: {self.word[: self.hints]}", 0.0, False, False, {}
