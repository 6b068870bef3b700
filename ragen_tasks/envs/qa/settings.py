"""Until tests/trainer/test_launch.py has the new path."""

from ragen_tasks.envs.qa.spec import RagEnv as RagEnv
