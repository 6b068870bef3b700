"""The plugin for lm-eval."""

from ragen_tasks.harness.discovery import register
from ragen_tasks.harness.task import MultiTurnTask

__all__ = ["MultiTurnTask", "register"]
