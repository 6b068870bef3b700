"""The six actions, and what each of them pops."""

from collections.abc import Sequence
from enum import Enum
from typing import Literal

PopRule = Literal["stretch", "one"]


class Action(str, Enum):
    PLAN = "plan"
    THINK = "think"
    SEARCH = "search"
    BACKTRACK = "backtrack"
    SUMMARY = "summary"
    CONCLUSION = "conclusion"


POPS = (Action.BACKTRACK, Action.SUMMARY)


def entries_popped(stack: Sequence[Action | None], action: Action | None, rule: PopRule = "stretch") -> int:
    """How many entries `action` takes off the top of `stack` before it pushes its own.

    The stack lies above the question, which is never popped. A search and its result are one entry, and so is a
    malformed reply (None). The stretch is what lies above the latest plan or summary. A summary pops the stretch,
    and a backtrack pops back through the latest search in it. Where that plan, summary or search is missing, and
    always under the rule "one", they pop the top entry.

    >>> stack = [Action.PLAN, Action.SEARCH, Action.SEARCH, Action.THINK]
    >>> entries_popped(stack, Action.SUMMARY), entries_popped(stack, Action.BACKTRACK)
    (3, 2)
    """
    if action not in POPS:
        return 0
    if rule == "stretch":
        for above, entry in enumerate(reversed(stack)):
            if action is Action.BACKTRACK and entry is Action.SEARCH:
                return above + 1
            if entry in (Action.PLAN, Action.SUMMARY):
                return above if action is Action.SUMMARY else 1
    return min(len(stack), 1)
