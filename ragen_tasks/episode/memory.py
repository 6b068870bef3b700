"""Which earlier turns stay in the context.

A new rule is a subclass of `Memory`: an entry in `MEMORIES`, or `memory: file.py:Class`. Transcripts record what it
edited, so replay, the viewer and the pop mask need to know nothing of it.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple, cast

from pydantic import NonNegativeInt, create_model

from ragen_tasks.episode.environment import Opening
from ragen_tasks.episode.room import Room
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Transcript, Turn
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings
from ragen_tasks.settings.spec import TaskSpec

PLAN = Tool("plan", "steps", "notes a plan.", is_note=True)
BACKTRACK, SUMMARY = "backtrack", "summary"
BRANCH, RETURN = "branch", "return"
_NOTHING_IS_UNDONE = (
    "Erased and replaced steps only leave your view. Nothing is undone, and you see the current state again."
)


class Request(NamedTuple):
    """Asks the policy for a note. Its next reply is that note, and never reaches the environment."""

    tag: str  # of the note, and the `memory_action` of its turn
    text: str  # ends the observation, and should name the tag


class Edit(NamedTuple):
    """How the context changes as a new turn enters it."""

    pops: int = 0  # so many turns leave the top, from under the new one
    pops_result: bool = False  # the observation of the top turn leaves, and its reply stays
    drops: Sequence[int] = ()  # then the turns at these places leave, counted from 0. The new turn has the last
    replaces: Mapping[int, str] = {}  # at the same places, a text to stand for the turn's observation
    asks: Request | None = None  # it uses a turn, so it is left out where only one remains


class Memory:
    """The rule of one episode. A turn is a reply with its observation, and the prompt lies under all turns.

    Args:
        settings: The task's.
        opening: What the environment said of itself.

    Any further parameters of a subclass's constructor are the task's `memory_args`.
    """

    #: Within `edit`, how many more tokens the context could hold if nothing left it.
    room: Room

    #: Whether a reply must carry what later ones need.
    needs_notes: ClassVar[bool] = False
    #: Whether every reply stays with its reasoning, which must carry what its observation will not.
    keeps_replies: ClassVar[bool] = False
    #: Whether the model's notes remove turns. Otherwise any that leave do so unannounced.
    pops_by_notes: ClassVar[bool] = False
    #: The task's keys that this rule heeds, of those that only some rules do.
    keys: ClassVar[tuple[str, ...]] = ()
    #: If set, so many turns stay, and the prompt shows the state that the oldest of them started from.
    state_before: int | None = None

    def __init__(self, settings: TaskSpec, opening: Opening) -> None:
        self.settings, self.opening = settings, opening

    @classmethod
    def check(cls, settings: TaskSpec) -> None:
        """Raise `ValueError` for settings that this rule cannot heed."""
        cls.arguments(settings)
        for key in sorted({key for rule in MEMORIES.values() for key in rule.keys}.difference(cls.keys)):
            if getattr(settings, key) != TaskSpec.model_fields[key].default:
                rules = " or ".join(f"`memory: {name}`" for name, rule in MEMORIES.items() if key in rule.keys)
                raise ValueError(f"`{key}` is for {rules}, and memory is {settings.memory}. Remove it")
        if hooks := [hook for hook in ("pops", "pops_result", "window") if hasattr(cls, hook)]:
            raise ValueError(f"memory: nothing calls {cls.__name__}.{hooks[0]}. Return an `Edit` from `edit`")

    @classmethod
    def arguments(cls, settings: TaskSpec) -> dict[str, Any]:
        """`memory_args`, checked against the constructor's parameters and their annotations."""
        parameters = _parameters(cast(type, cls))
        if settings.memory_args and not parameters.model_fields:
            raise InputError(f"`memory: {settings.memory}` takes no `memory_args`. Remove them")
        return dict(parameters.parse(settings.memory_args or {}, "memory_args"))

    def tools(self) -> list[Tool]:
        """The memory actions that the model may take."""
        return []

    def rules(self) -> str:
        """What the prompt says of this memory, beside its tools."""
        return ""

    def edit(self, stack: Sequence[Turn], turn: Turn) -> Edit:
        """The one edit of this turn. `stack` holds the turns in the context before `turn` enters it."""
        return Edit(drops=self.drops([*stack, turn]))

    def drops(self, stack: Sequence[Turn]) -> Sequence[int]:
        """In place of `edit`: the places in `stack` of the turns that leave, now that the new one is its last."""
        return ()


@cache
def _parameters(rule: type) -> type[Settings]:
    fields: dict[str, Any] = {}
    for own in list(inspect.signature(rule).parameters.values())[2:]:
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY):
            annotation = Any if own.annotation is own.empty else own.annotation
            fields[own.name] = annotation, ... if own.default is own.empty else own.default
    return create_model("Parameters", __base__=Settings, __module__=rule.__module__, **fields)


class FullMemory(Memory):
    """Every turn stays."""


class WindowMemory(Memory):
    """The last `history` turns stay. With a state, the prompt shows the one that the oldest of them started from."""

    keys = ("history",)

    def __init__(self, settings: TaskSpec, opening: Opening) -> None:
        super().__init__(settings, opening)
        self._turns = settings.history or 0
        if not (self._turns or opening.has_state):
            raise InputError("With `history: 0` the model would never see a result in this task. Set it to 1 or more.")
        self.state_before = self._turns if opening.has_state else None

    @classmethod
    def check(cls, settings: TaskSpec) -> None:
        super().check(settings)
        if settings.history is None:
            raise ValueError("`memory: window` needs `history`, the number of turns that stay in the context")

    def rules(self) -> str:
        if self.opening.has_state:  # which is always in view, so nothing that the game needs is lost
            return ""
        return f"Only your last {'step stays' if self._turns == 1 else f'{self._turns} steps stay'} in view."

    def drops(self, stack: Sequence[Turn]) -> Sequence[int]:
        return range(len(stack) - self._turns)


class MaskMemory(Memory):
    """Observation masking: all replies stay, and `mark` stands for each observation before the last `history`."""

    keys = ("history",)
    keeps_replies = True

    def __init__(self, settings: TaskSpec, opening: Opening, mark: str = "(hidden)") -> None:
        super().__init__(settings, opening)
        self._turns, self._mark = settings.history or 0, mark

    @classmethod
    def check(cls, settings: TaskSpec) -> None:
        super().check(settings)
        if not settings.history:
            raise ValueError("`memory: mask` needs `history`, the number of observations that stay, at least 1")

    def rules(self) -> str:
        latest = "the response to the latest" if self._turns == 1 else f"the responses to the last {self._turns}"
        advice = "" if self.opening.has_state else " So before its action, each reply must note what you have found."
        return f"All your replies stay in view, but only {latest}.{advice}"

    def edit(self, stack: Sequence[Turn], turn: Turn) -> Edit:
        place = len(stack) - self._turns
        return Edit(replaces={place: self._mark} if place >= 0 and stack[place].observation else {})


class CompactMemory(Memory):
    """When the next turn might not fit, the policy is asked for a summary, which replaces all turns.

    A turn is taken to need `reserve` tokens: by default a full reply, and the longest observation so far.
    """

    pops_by_notes = True
    REQUEST = Request(
        SUMMARY,
        "Your context is nearly full, and all your steps will now be erased. Take no action in this reply. "
        "Start it with <summary>, and write down all that you have found and still need.",
    )

    def __init__(self, settings: TaskSpec, opening: Opening, reserve: NonNegativeInt | None = None) -> None:
        super().__init__(settings, opening)
        self._reserve, self._longest = reserve, ""

    @classmethod
    def check(cls, settings: TaskSpec) -> None:
        super().check(settings)
        if settings.max_observation_tokens:
            raise ValueError("`max_observation_tokens` could truncate the request of `memory: compact`. Set it to null")

    def edit(self, stack: Sequence[Turn], turn: Turn) -> Edit:
        if turn.memory_action == SUMMARY:
            return Edit(pops=len(stack))
        self._longest = max(self._longest, turn.observation, key=len)
        if self._reserve is None:
            spare = self.room.left(self.REQUEST.text + self._longest) - self.settings.max_tokens
        else:
            spare = self.room.left(self.REQUEST.text) - self._reserve
        return Edit(asks=self.REQUEST if spare < 0 else None)


class FoldMemory(Memory):
    """Context folding (Sun et al., 2025): a return pops back through the latest branch. Branches may nest."""

    pops_by_notes = True

    def tools(self) -> list[Tool]:
        replaces = "ends your latest branch. The branch and its steps are erased, and only this result stays."
        return [
            Tool(BRANCH, "subtask", "starts a branch, for one part of the task.", is_note=True),
            Tool(RETURN, "result", replaces, is_note=True, stands_alone=True),
        ]

    def rules(self) -> str:
        return _NOTHING_IS_UNDONE if self.opening.has_state else ""

    def edit(self, stack: Sequence[Turn], turn: Turn) -> Edit:
        branches = [place for place, entry in enumerate(stack) if entry.memory_action == BRANCH]
        return Edit(pops=len(stack) - branches[-1] if branches and turn.memory_action == RETURN else 0)


def has_open_branch(transcript: Transcript) -> bool:
    """Whether a return would now pop anything."""
    return any(turn.memory_action == BRANCH for turn in transcript.stack())


class RewriteMemory(Memory):
    """MEM1's rule (Zhou et al., 2025): the prompt, the last reply and its observation stay."""

    needs_notes = True

    def rules(self) -> str:
        return (
            "Only this message, your latest reply and the response to it stay in view. "
            "So before its action, each reply must restate all that you still need."
        )

    def drops(self, stack: Sequence[Turn]) -> Sequence[int]:
        return range(len(stack) - 1)


class StackMemory(Memory):
    """AgenticRAG-R1's stack: the model pops turns by a summary or a backtrack. A pop forgets, and undoes nothing.

    The stretch is what lies above the latest plan or summary, or above the prompt if there is neither.

        before                          action      after
        plan search search think        summary     plan summary
        search search                   summary     summary
        plan summary summary            summary     plan summary
        plan search search think        backtrack   plan search backtrack
        search plan think               backtrack   search plan backtrack

    Under `pop_rule: one`, both actions pop the top turn. Under `paper`, they pop the top entry, and a call and its
    result are two entries. So after a search the passages go, and the query stays.
    """

    keys = ("pop_rule",)
    pops_by_notes = True

    def tools(self) -> list[Tool]:
        erased = replaced = "your latest step"
        anchors = [name for name in (PLAN.name, SUMMARY) if name not in self.settings.without_actions]
        anchor = " or ".join(anchors)
        if self.settings.pop_rule == "paper":
            erased = replaced = "the result of your latest step, or that step itself if it has none"
        elif self.settings.pop_rule == "stretch":
            none = "neither" if len(anchors) > 1 else "none"
            replaced = (
                f"the steps since your latest {anchor}, or all steps if there is {none}. "
                "Right after a summary, it replaces that one and any summaries directly before it"
            )
            if calls := [tool.name for tool in self.opening.tools if not (tool.is_note or tool.is_final)]:
                since = f" since your latest {anchor}" if anchors else ""
                erased = (
                    f"your latest {' or '.join(calls)} and what followed it. "
                    f"If there is none{since}, it erases your latest step"
                )
        return [
            PLAN,
            Tool(BACKTRACK, "reason", f"erases {erased}.", may_be_empty=True, is_note=True, stands_alone=True),
            Tool(SUMMARY, "facts", f"replaces {replaced}.", is_note=True, stands_alone=True),
        ]

    def rules(self) -> str:
        return _NOTHING_IS_UNDONE if self.opening.has_state else ""

    def edit(self, stack: Sequence[Turn], turn: Turn) -> Edit:
        if turn.memory_action not in (BACKTRACK, SUMMARY):
            return Edit()
        if self.settings.pop_rule == "paper" and stack and stack[-1].calls:
            return Edit(pops_result=True)
        return Edit(pops=self._depth(stack, turn) if self.settings.pop_rule == "stretch" else min(len(stack), 1))

    def _depth(self, stack: Sequence[Turn], turn: Turn) -> int:
        from_top = stack[::-1]
        stretch = list(takewhile(lambda entry: entry.memory_action not in (PLAN.name, SUMMARY), from_top))
        if turn.memory_action == BACKTRACK:
            return next((depth for depth, entry in enumerate(stretch, start=1) if entry.calls), min(len(stack), 1))
        summaries = list(takewhile(lambda entry: entry.memory_action == SUMMARY, from_top))
        return len(stretch or summaries)


#: The values of the key `memory`.
MEMORIES: dict[str, type[Memory]] = {
    "full": FullMemory,
    "window": WindowMemory,
    "mask": MaskMemory,
    "rewrite": RewriteMemory,
    "compact": CompactMemory,
    "fold": FoldMemory,
    "stack": StackMemory,
}
