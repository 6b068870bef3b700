"""Laying a recipe over verl's YAML files and under the user's.

Hydra merges `+ext=` after every other file, and has no extension point for the order of its defaults list.
"""

import re
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra.core.default_element import ResultDefault
from omegaconf import MISSING, DictConfig

from verl_ext.config.recipes import unresolved

_merge_files = ConfigLoaderImpl._compose_config_from_defaults_list

_RECIPES = "://verl_ext.config"
#: What verl ships, and not a config that the user keeps beside it in a checkout.
_VERLS = re.compile(r"verl.trainer.config/+(.+/.+|(_generated_)?ppo_(\w+_)?trainer|legacy_reward_impl)(\.yaml)?$")


def put_recipes_under_users_files() -> None:
    """From now on, in this process. A config with no recipe is composed as before."""
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge  # type: ignore[method-assign, assignment]


def _merge(loader: ConfigLoaderImpl, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
    recipes: list[ResultDefault] = []
    others: list[ResultDefault] = []
    users = []
    for default in defaults:
        file, name = loader._load_single_config(default, repo), str(default.config_path)
        if file.path.endswith(_RECIPES):
            recipes.append(default)
            continue
        others.append(default)
        if not (name.startswith("hydra/") or _VERLS.search(f"{file.path}/{name}")):
            users.append(unresolved(file.config))
    recipe = unresolved(_merge_files(loader, recipes, repo))
    for own in users:
        recipe = _without(recipe, own)
    config = _merge_files(loader, others, repo)
    config.merge_with(recipe)
    return config


def _without(values: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """What `own` does not set.

    >>> _without({"a": {"b": 1, "c": 2}, "d": 3, "e": 4}, {"a": {"b": 5}, "d": None, "e": "???"})
    {'a': {'c': 2}, 'e': 4}
    """
    left = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(own.get(key), dict):
            left[key] = _without(value, own[key])
        elif own.get(key, MISSING) == MISSING:
            left[key] = value
    return left
