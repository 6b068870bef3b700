"""Making an environment from the `env_id` of a task."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.utils.seeds import derive_seed


def make_env(env_id: str, settings: Mapping[str, Any]) -> gymnasium.Env:
    """`env_id` is a registered id, or MODULE:NAME.

    MODULE is an import path or a .py file. NAME is a class or function in it, or an id that importing it registers.
    """
    where, _, name = env_id.rpartition(":")
    module = _import(where) if where else None
    if maker := getattr(module, name, None):
        _check_keys(maker, settings)
        env = maker(**settings)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"env_id: {env_id} gave a {type(env).__name__}. It must be a gymnasium.Env.")
        return env
    if name not in gymnasium.registry:
        own = [key for key, value in vars(module).items() if isinstance(value, type)] if module else []
        raise InputError(f"env_id: there is no environment {name!r}. {suggest(name, [*own, *gymnasium.registry])}")
    entry_point = gymnasium.spec(name).entry_point
    own_settings = {key: value for key, value in settings.items() if key != "max_episode_steps"}
    try:
        _check_keys(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point, own_settings)
        return gymnasium.make(name, disable_env_checker=True, **settings)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"env_id: cannot make {name}. {error}") from error


@cache
def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        try:
            return importlib.import_module(where)
        except ModuleNotFoundError as error:
            raise InputError(f"env_id: {error}. Install it, or give a file, as in my_env.py:MyEnv.") from error
    if not Path(where).is_file():
        raise InputError(f"env_id: there is no file {where}. Its path is relative to the YAML.")
    spec = importlib.util.spec_from_file_location(f"_ragen_env_{derive_seed(where)}", where)
    assert spec and spec.loader  # a .py file always has them
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_keys(maker: Callable[..., Any] | None, settings: Mapping[str, Any]) -> None:
    signature = inspect.signature(maker) if maker else inspect.Signature()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return
    for key in settings:
        if key not in signature.parameters:
            raise InputError(f"env: unknown key {key!r}. {suggest(key, signature.parameters)}")
