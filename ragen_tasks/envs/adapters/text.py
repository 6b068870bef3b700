"""Anyone's Gymnasium environment, made to look like ours."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.errors import InputError, suggest


class SuccessRule:
    """`info.KEY`, `terminated`, or the episode's total against a number, as in `reward >= 1`."""

    def __init__(self, rule: str) -> None:
        match = re.fullmatch(r"terminated|info\.(\S+)|reward *(>=?) *(-?\d+(?:\.\d+)?)", rule.strip())
        if match is None:
            raise InputError(f"success: {rule!r} is no rule. Write info.KEY, terminated, reward > N or reward >= N")
        self._key, self._comparison, self._threshold = match.groups()

    def holds(self, reward: float, terminated: bool, info: Mapping[str, Any]) -> bool:
        if self._comparison:
            return reward > float(self._threshold) or (self._comparison == ">=" and reward == float(self._threshold))
        if self._key and terminated and self._key not in info:
            raise InputError(
                f"success: the episode ended with no {self._key!r} in its info. {suggest(self._key, map(str, info))} "
                "Or use another rule, such as `success: reward > 0`."
            )
        return bool(info.get(self._key)) if self._key else terminated


class TextAdapter(gymnasium.Wrapper[str, str, Any, Any]):
    """Words in, text out, and a verdict under `info["success"]`.

    An instance's seed decides what `reset` deals, so all its rollouts start alike. The rollout's own seed then takes
    over `np_random`, so that later chance is independent.
    """

    def __init__(
        self, env: gymnasium.Env, actions: Mapping[str, Any] | None, observation: str | None, success: SuccessRule
    ) -> None:
        super().__init__(env)
        self._actions, self._observation, self._success = actions, observation, success
        space = getattr(env, "action_space", None)
        if actions:
            # Text spaces are often declared loosely, with no room for a space or a capital.
            checked = space is not None and not isinstance(space, gymnasium.spaces.Text)
            if refused := [word for word, value in actions.items() if checked and value not in env.action_space]:
                raise InputError(f"actions: the environment takes {space}, so map {refused} to values in it.")
            self.action_space = Words(actions)
        elif space is None:
            self.action_space = gymnasium.spaces.Text(10_000)
        elif not isinstance(space, gymnasium.spaces.Text | Words):
            raise InputError(f"The environment takes {space}, not text. Name its actions: `actions: {{WORD: VALUE}}`.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        instance_seed = options["instance"]["seed"] if options else seed
        observation, info = self.env.reset(seed=instance_seed)
        if seed != instance_seed:
            self.env.unwrapped.np_random = np.random.default_rng(seed)
        self._reward = 0.0
        return self._text(observation), _understood(info)

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(
            self._actions[action] if self._actions else action
        )
        self._reward = round(self._reward + float(reward), 10)
        success = self._success.holds(self._reward, bool(terminated), info)
        return self._text(observation), reward, terminated, truncated, {**_understood(info), "success": success}

    def _text(self, observation: Any) -> str:
        if self._observation == "render":
            observation = self.env.render()
        elif self._observation is not None:
            return self._filled(self._observation, observation)
        if not isinstance(observation, str):
            raise InputError(
                f"observation: the environment shows a {type(observation).__name__}, not text. "
                "Set `observation: render` if it draws itself in text, or give a template such as 'You hold {0}'."
            )
        return observation.strip("\n")

    @staticmethod
    def _filled(template: str, observation: Any) -> str:
        parts = observation if isinstance(observation, tuple) else (observation,)
        try:
            return template.format(*parts, **(observation if isinstance(observation, Mapping) else {}))
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"observation: {template!r} does not fit {observation!r} ({error!r}).") from None


def _understood(info: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that an episode reads. An environment that was not written for us may mean something else by them."""
    kinds = {
        "valid": bool | np.bool_,
        "effective": bool | np.bool_,
        "refusal": str,
        "rules": str,
        "legend": str,
        "metrics": Mapping,
    }
    kept = {key: info[key] for key, kind in kinds.items() if isinstance(info.get(key), kind)}
    figures = kept.pop("metrics", {}).items()
    return {**kept, "metrics": {str(name): float(value) for name, value in figures if isinstance(value, Real)}}
