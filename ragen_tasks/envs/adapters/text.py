"""Making anyone's Gymnasium environment from a task's keys, so that it looks like ours."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from ragen_tasks.envs.adapters.base import Describer, SuccessRule
from ragen_tasks.envs.games.words import Words
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.user_code.loading import import_module, load_object

Wrapper = dict[str, dict[str, Any]]  # one name, and its arguments


def env_maker(env_id: str, settings: Mapping[str, Any]) -> Callable[[], gymnasium.Env]:
    """What makes the environment. `env_id` is a registered id, or MODULE:NAME.

    MODULE is an import path or a .py file. NAME is a class or function in it, or an id that importing it registers.
    """
    where, _, name = env_id.rpartition(":")
    module = import_module(where, "env_id") if where else None
    if maker := getattr(module, name, None):
        _check_keys(maker, settings)
        return lambda: _checked(maker(**settings), f"env_id: {env_id}")
    if name not in gymnasium.registry:
        own = [key for key, value in vars(module).items() if isinstance(value, type)] if module else []
        raise InputError(f"env_id: there is no environment {name!r}. {suggest(name, [*own, *gymnasium.registry])}")
    return partial(_make_registered, name, settings)


def load_wrapper(wrapper: Wrapper) -> Callable[[gymnasium.Env], gymnasium.Env]:
    """What wraps an environment. A name without a module is one of `gymnasium.wrappers`."""
    [(name, arguments)] = wrapper.items()
    if ":" not in name and name not in gymnasium.wrappers.__all__:
        raise InputError(f"wrappers: Gymnasium has no {name!r}. {suggest(name, gymnasium.wrappers.__all__)}")
    wrapper_class = load_object(name if ":" in name else f"gymnasium.wrappers:{name}", "wrappers")
    try:
        inspect.signature(wrapper_class).bind("env", **arguments)
    except TypeError as error:
        raise InputError(f"wrappers: {name}: {error}. Give its arguments as {{NAME: {{KEY: VALUE}}}}.") from None

    def wrap(env: gymnasium.Env) -> gymnasium.Env:
        try:
            wrapped = wrapper_class(env, **arguments)
        except Exception as error:
            raise InputError(f"wrappers: {name} cannot wrap this environment: {error!r}") from error
        return _checked(wrapped, f"wrappers: {name}")

    return wrap


def _make_registered(name: str, settings: Mapping[str, Any]) -> gymnasium.Env:
    entry_point = gymnasium.spec(name).entry_point
    own_settings = {key: value for key, value in settings.items() if key != "max_episode_steps"}
    try:
        _check_keys(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point, own_settings)
        return gymnasium.make(name, disable_env_checker=True, **settings)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"env_id: cannot make {name}. {error}") from error


def _checked(env: Any, source: str) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{source} gave a {type(env).__name__}. It must be a gymnasium.Env.")
    return env


def _check_keys(maker: Callable[..., Any] | None, settings: Mapping[str, Any]) -> None:
    signature = inspect.signature(maker) if maker else inspect.Signature()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return
    for key in settings:
        if key not in signature.parameters:
            raise InputError(f"env: unknown key {key!r}. {suggest(key, signature.parameters)}")


class TextAdapter(gymnasium.Wrapper[str, str, Any, Any]):
    """Words in, text out, and a verdict under `info["success"]`.

    An instance's seed decides what `reset` deals, so all its rollouts start alike. The rollout's own seed then takes
    over `np_random`, so that later chance is independent.
    """

    def __init__(
        self, env: gymnasium.Env, actions: Mapping[str, Any] | None, describer: Describer | None, success: str
    ) -> None:
        super().__init__(env)
        self._actions, self._describer, self._rule = actions, describer, success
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
        self._success = SuccessRule(self._rule)
        return self._text(observation, info), _understood(info)

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(
            self._actions[action] if self._actions else action
        )
        success = self._success.after_step(float(reward), bool(terminated), info)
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
