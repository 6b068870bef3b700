"""Making an environment from the `env_id` and the `wrappers` of a task."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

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
