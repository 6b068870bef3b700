"""The OpenEnv server.

pip install openenv   # in an environment of its own, since it needs version 1 of `mcp`
uvicorn server:app --host 127.0.0.1 --port 8000
"""

import random
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class NumberGame(Environment):
    """Find a secret number from hints of higher and lower."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **options: Any) -> Hint:
        rng = random.Random(seed)
        highest = options.get("highest") or rng.randint(50, 100)
        self.secret = rng.randint(1, highest)
        return Hint(text=f"Find my number, which is between 1 and {highest}.")

    def step(self, action: Guess, timeout_s: float | None = None, **options: Any) -> Hint:
        if action.number == self.secret:
            return Hint(text="That is my number.", reward=1.0, done=True)
        return Hint(text=f"My number is {'higher' if self.secret > action.number else 'lower'}.", reward=0.0)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(NumberGame, Guess, Hint, max_concurrent_envs=16)
