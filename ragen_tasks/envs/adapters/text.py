"""Anyone's Gymnasium environment, made to look like ours."""

from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from ragen_tasks.envs.adapters.observations import Describer
from ragen_tasks.envs.adapters.success import SuccessRule
from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.errors import InputError


class TextAdapter(gymnasium.Wrapper[str, str, Any, Any]):
    """Words in, text out, and a verdict under `info["success"]`.

    An instance's seed decides what `reset` deals, so all its rollouts start alike. The rollout's own seed then takes
    over `np_random`, so that later chance is independent.
    """

    def __init__(
        self, env: gymnasium.Env, actions: Mapping[str, Any] | None, describer: Describer | None, success: SuccessRule
    ) -> None:
        super().__init__(env)
        self._actions, self._describer, self._success = actions, describer, success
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
        instance: Mapping[str, Any] = options["instance"] if options else {"seed": seed}
        # A copy, since all rollouts share the instance and the game may play on what it is given.
        own = {"options": deepcopy(instance["options"])} if instance.get("options") else {}
        observation, info = self.env.reset(seed=instance["seed"], **own)
        if seed != instance["seed"]:
            self.env.unwrapped.np_random = np.random.default_rng(seed)
        self._reward = 0.0
        return self._text(observation, info), _understood(info)

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(
            self._actions[action] if self._actions else action
        )
        self._reward = round(self._reward + float(reward), 10)
        success = self._success.holds(self._reward, bool(terminated), info)
        text = self._text(observation, info)
        return text, reward, terminated, truncated, {**_understood(info), "success": success}

    def _text(self, observation: Any, info: Mapping[str, Any]) -> str:
        if self._describer and self._describer.setting == "render":
            observation = self.env.render()
        elif self._describer:
            return self._describer.text(observation, info=info, env=self.env.unwrapped)
        if not isinstance(observation, str):
            raise InputError(
                f"observation: the environment shows a {type(observation).__name__}, not text. "
                "Set `observation: render` if it draws itself in text, or give a template such as 'You hold {0}', "
                "or a function as file.py:name."
            )
        return observation.strip("\n")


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
