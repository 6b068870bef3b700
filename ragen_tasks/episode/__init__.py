"""The turn protocol that every host drives."""

from ragen_tasks.episode.base import Baseline, Bounds, Episode, Instance, Split, Task
from ragen_tasks.episode.transcript import Message, StopReason, Transcript, Turn

__all__ = ["Baseline", "Bounds", "Episode", "Instance", "Message", "Split", "StopReason", "Task", "Transcript", "Turn"]
