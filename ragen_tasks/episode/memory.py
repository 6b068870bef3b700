"""Which earlier turns stay in the context.

A new rule is a subclass of `Memory`: an entry in `MEMORIES`, or `memory: file.py:Class`. Transcripts record what it
removed, so replay, the viewer and the pop mask need to know nothing of it.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, model_validator

from ragen_tasks.episode.environment import Opening
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Turn, Window
from ragen_tasks.errors import InputError, Settings
from ragen_tasks.user_code.loading import class_named

PopRule = Literal["stretch", "one", "paper"]

PLAN = Tool("plan", "steps", "notes a plan.", is_note=True)
BACKTRACK, SUMMARY = "backtrack", "summary"


class MemorySettings(Settings):
    """A task's keys that choose its memory."""

    memory: str
    history: NonNegativeInt | None = None  # under `window`
    pop_rule: PopRule = "stretch"  # under `stack`
    without_actions: tuple[Literal["plan", "summary", "backtrack"], ...] = ()  # the model cannot take these

    @property
    def memory_class(self) -> type["Memory"]:
        """The class that `memory` names."""
        return class_named(self.memory, "memory", MEMORIES, Memory)

    @classmethod
    def default_memory(cls, keys: Mapping[str, Any]) -> str:
        """The memory of a task that names none, and sets no `history`."""
        return "full"

    @classmethod
    def supersede(cls, keys: dict[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
        """One file's keys, with those inherited ones reset that belong to a memory which it replaces."""
        if keys.get("history") is not None:
            keys = {"memory": "window", **keys}
        elif "history" in keys and inherited.get("memory") == "window":
            keys = {"memory": None, **keys}
        if keys.get("memory") not in (None, inherited.get("memory")):
            keys = {"history": None, "pop_rule": "stretch", **keys}
        return keys

    @classmethod
    def settle_memory(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """All of a task's keys, with `memory` among them."""
        if keys.get("memory") is not None:
            return keys
        return {**keys, "memory": cls.default_memory(keys) if keys.get("history") is None else "window"}

    @model_validator(mode="before")
    @classmethod
    def _name_a_memory(cls, keys: Any) -> Any:
        return cls.settle_memory(dict(keys)) if isinstance(keys, Mapping) else keys

    @model_validator(mode="after")
    def _fit_the_memory(self) -> "MemorySettings":
        is_window, is_stack = issubclass(self.memory_class, WindowMemory), issubclass(self.memory_class, StackMemory)
        if is_window and self.history is None:
            raise ValueError("`memory: window` needs `history`, the number of turns that stay in the context")
        if not is_window and self.history is not None:
            raise ValueError(f"`history` is for `memory: window`, and memory is {self.memory}. Remove one of them")
        if not is_stack and self.pop_rule != "stretch":
            raise ValueError(f"`pop_rule` is for `memory: stack`, and memory is {self.memory}. Remove one of them")
        return self


class Memory:
    """The rule of one episode. A turn is a reply with its observation, and the prompt lies under all turns.

    Args:
        settings: The task's.
        opening: What the environment said of itself.
    """

    #: Whether a reply must carry what later ones need.
    needs_notes: ClassVar[bool] = False

    def __init__(self, settings: MemorySettings, opening: Opening) -> None:
        self.settings, self.opening = settings, opening

    def tools(self) -> list[Tool]:
        """The memory actions that the model may take."""
        return []

    def rules(self) -> str:
        """What the prompt says of this memory, beside its tools."""
        return ""

    def pops(self, stack: Sequence[Turn], turn: Turn) -> int:
        """How many turns leave the top of `stack`, the turns in the context, before the new `turn` enters it."""
        return 0

    def pops_result(self, stack: Sequence[Turn], turn: Turn) -> bool:
        """Whether `turn` removes the observation of the top turn of `stack`, and leaves that turn's reply."""
        return False

    def drops(self, stack: Sequence[Turn]) -> Sequence[int]:
        """The places in `stack`, from 0, of the turns that leave it now that the new one is its last."""
        return ()

    def window(self, preamble: str) -> Window | None:
        """How the prompt changes once the first turn is out of view. `preamble` is the prompt without its state."""
        return None


class FullMemory(Memory):
    """Every turn stays."""


class WindowMemory(Memory):
    """The last `history` turns stay. With a state, the prompt shows the one that the oldest of them started from."""

    def __init__(self, settings: MemorySettings, opening: Opening) -> None:
        super().__init__(settings, opening)
        self._turns = settings.history or 0
        if not (self._turns or opening.has_state):
            raise InputError("With `history: 0` the model would never see a result in this task. Set it to 1 or more.")

    def rules(self) -> str:
        if self.opening.has_state:  # which is always in view, so nothing that the game needs is lost
            return ""
        return f"Only your last {'step stays' if self._turns == 1 else f'{self._turns} steps stay'} in view."

    def drops(self, stack: Sequence[Turn]) -> Sequence[int]:
        return range(len(stack) - self._turns)

    def window(self, preamble: str) -> Window | None:
        return Window(turns=self._turns, preamble=preamble) if self.opening.has_state else None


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
        if not self.opening.has_state:
            return ""
        return "Erased and replaced steps only leave your view. Nothing is undone, and you see the current state again."

    def pops(self, stack: Sequence[Turn], turn: Turn) -> int:
        if turn.memory_action not in (BACKTRACK, SUMMARY) or self.pops_result(stack, turn):
            return 0
        top = min(len(stack), 1)
        if self.settings.pop_rule != "stretch":
            return top
        from_top = stack[::-1]
        stretch = list(takewhile(lambda entry: entry.memory_action not in (PLAN.name, SUMMARY), from_top))
        if turn.memory_action == BACKTRACK:
            return next((depth for depth, entry in enumerate(stretch, start=1) if entry.calls), top)
        summaries = list(takewhile(lambda entry: entry.memory_action == SUMMARY, from_top))
        return len(stretch or summaries)

    def pops_result(self, stack: Sequence[Turn], turn: Turn) -> bool:
        has_result_on_top = bool(stack and stack[-1].calls)
        return self.settings.pop_rule == "paper" and turn.memory_action in (BACKTRACK, SUMMARY) and has_result_on_top


#: The values of the key `memory`.
MEMORIES: dict[str, type[Memory]] = {
    "full": FullMemory,
    "window": WindowMemory,
    "stack": StackMemory,
    "rewrite": RewriteMemory,
}
