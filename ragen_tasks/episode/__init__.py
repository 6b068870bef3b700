"""One episode, made of an environment, a memory and a format, and the loop that plays it."""

from ragen_tasks.episode.agent.session import Session
from ragen_tasks.episode.environment import Environment, Opening, State, StepResult
from ragen_tasks.episode.episode import Episode
from ragen_tasks.episode.formats.base import Format, Reading
from ragen_tasks.episode.memory import Edit, Memory, Request
from ragen_tasks.episode.policy import Policy, Reply, Script
from ragen_tasks.episode.rollout import rollout
from ragen_tasks.episode.task import Baseline, Bounds, Instance, Split, Task
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Message, StopReason, ToolCall, Transcript, Turn

__all__ = [
    "Baseline",
    "Bounds",
    "Edit",
    "Environment",
    "Episode",
    "Format",
    "Instance",
    "Memory",
    "Message",
    "Opening",
    "Policy",
    "Reading",
    "Reply",
    "Request",
    "Script",
    "Session",
    "Split",
    "State",
    "StepResult",
    "StopReason",
    "Task",
    "Tool",
    "ToolCall",
    "Transcript",
    "Turn",
    "rollout",
]
