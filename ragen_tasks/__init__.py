"""Multi-turn tasks for language-model agents. Importing this package registers the Gymnasium environments."""

import gymnasium

gymnasium.register("ragen/Sokoban-v0", entry_point="ragen_tasks.envs.sokoban:SokobanEnv", disable_env_checker=True)
