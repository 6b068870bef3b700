"""Multi-turn tasks for language-model agents. Importing this package registers the Gymnasium environments."""

import gymnasium

from ragen_tasks.spec import load_task

__all__ = ["load_task"]

for _name in ("Bandit", "FrozenLake", "Sokoban", "WebShop"):
    gymnasium.register(
        f"ragen/{_name}-v0", f"ragen_tasks.envs.games.{_name.lower()}.env:{_name}Env", disable_env_checker=True
    )
