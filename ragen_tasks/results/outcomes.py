"""How an episode ended and how hard its instance is, in words."""

import re
from bisect import bisect
from functools import cache

from ragen_tasks.episode import Bounds, Instance, StopReason, Transcript, Turn
from ragen_tasks.spec import TaskSpec, spec_classes

SOLVED, FAILED, MALFORMED = "Solved", "Infrastructure error", "Malformed replies"
CODE_ERROR, TOOL_ERRORS = "Code error", "Tool errors"

_ENDINGS = {
    StopReason.TURN_LIMIT: "Out of turns",
    StopReason.ACTION_LIMIT: "Out of actions",
    StopReason.CONTEXT_OVERFLOW: "Context overflow",
    StopReason.CODE_ERROR: CODE_ERROR,
    StopReason.FAILED: FAILED,
    None: "Unfinished",
}
#: What each outcome means, where its name does not say.
MEANINGS = {
    SOLVED: "The environment reports success.",
    MALFORMED: "Most replies held no action in the format that the prompt asks for.",
    "Truncated replies": "Most replies reached max_tokens before they gave an action.",
    "Invalid actions": "Most replies had the right format, but named no action that the environment takes.",
    "Unfinished": "The episode was saved before it ended.",
    "Out of turns": "The task was not solved within max_turns replies.",
    "Out of actions": "The task was not solved within max_actions actions.",
    "Context overflow": "The context left no room for another reply.",
    CODE_ERROR: "A reply made the environment, the agent or the outcome function fail.",
    TOOL_ERRORS: "Most calls of the task's tools raised or ran out of time.",
    FAILED: "A server or the environment failed, which is not held against the model.",
}
_BANDS = (10, 30, 50)  # random play's chance, in percent


@cache
def spec_class_of(kind: str) -> type[TaskSpec]:
    """The class that has the words for a kind of task. Of one that is not installed, it is the base class."""
    return spec_classes()[kind].load() if kind in spec_classes() else TaskSpec


def outcome(transcript: Transcript, spec_class: type[TaskSpec]) -> str:
    """One reason for each episode. Running out of turns is put down to the replies if most of them held no action."""
    turns, reason = transcript.turns, transcript.stop_reason
    if transcript.success and reason is not StopReason.FAILED:
        return SOLVED
    calls = transcript.own_tool_calls()
    if transcript.failure is None and 2 * sum(bool(call.error) for call in calls) > len(calls):
        return TOOL_ERRORS
    if reason is StopReason.FINISHED:
        return spec_class.loss_label
    idle = [turn for turn in turns if not turn.actions]
    if reason is not StopReason.TURN_LIMIT or 2 * len(idle) <= len(turns):
        return _ENDINGS[reason]
    causes = list(map(_why_idle, idle))
    return max(causes, key=causes.count)


def _why_idle(turn: Turn) -> str:
    if turn.well_formed:
        return "Invalid actions"
    return "Truncated replies" if turn.cut else MALFORMED


def difficulty(
    instance: Instance, grade: str | None, bounds: Bounds | None, spec_class: type[TaskSpec]
) -> tuple[float, str] | None:
    """A place in the order from easy to hard, and a label. None where nothing is known of the instance."""
    if level := spec_class.difficulty(instance):
        return level
    if grade:
        return int(re.findall(r"\d+", f"{grade} 0")[0]), grade.replace("_", " ")
    if bounds and bounds.floor is not None:
        band, edges = bisect(_BANDS, 100 * bounds.floor), (0, *_BANDS, 100)
        return -band, f"Random play wins {edges[band]} to {edges[band + 1]}%"
    return None
