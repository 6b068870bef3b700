"""Multi-turn tasks for language-model agents. Importing this package registers the Gymnasium environments."""

import gymnasium

from ragen_tasks.spec import load_task

__all__ = ["load_task"]

for _name, _entry_point in {
    "Bandit": "bandit.env:BanditEnv",
    "FrozenLake": "frozenlake.env:FrozenLakeEnv",
    "Sokoban": "sokoban.env:SokobanEnv",
    "WebShop": "webshop.env:WebShopEnv",
}.items():
    gymnasium.register(f"ragen/{_name}-v0", entry_point=f"ragen_tasks.envs.{_entry_point}", disable_env_checker=True)
