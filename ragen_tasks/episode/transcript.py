"""The record of an episode. Its JSON is a stored format: raise `format_version` when old files need migrating."""

from collections.abc import Sequence
from enum import Enum
from typing import Literal

from pydantic import BaseModel, JsonValue

Message = dict[str, str]  # "role" and "content"


class StopReason(str, Enum):
    """Why an episode ended."""

    FINISHED = "finished"  # the game ended, or the agent gave its conclusion
    TURN_LIMIT = "turn_limit"
    ACTION_LIMIT = "action_limit"
    CONTEXT_OVERFLOW = "context_overflow"
    FAILED = "failed"  # an infrastructure error, of a server or an environment: the episode has no score


class ToolCall(BaseModel):
    """One call of the environment."""

    name: str
    arguments: dict[str, JsonValue]
    data: dict[str, JsonValue] = {}  # what the environment records of it, such as the passages that were shown
    refused: bool = False  # it was no valid action

    @property
    def text(self) -> str:
        """The arguments' values as one text. A built-in tool has one argument."""
        return " ".join(map(str, self.arguments.values()))

    @property
    def had_effect(self) -> bool:
        """False if it was refused, or the environment said that it changed nothing."""
        return not self.refused and self.data.get("effective") is not False


class Turn(BaseModel):
    """One reply and what came of it."""

    reply: str  # all that the model wrote
    kept: str  # the part that stays in its context
    well_formed: bool
    actions: list[str] = []  # those that were carried out: a game's moves, or the name of the tool
    calls: list[ToolCall] = []  # those that reached the environment. Release 0.1.0 recorded none
    memory_action: str | None = None  # the tool of a reply that only writes to the context, such as "summary"
    note: str | None = None  # what it wrote
    observation: str = ""  # the user message that answers the reply; empty after a conclusion
    popped: int = 0  # how many earlier turns left the context before this one entered it
    dropped: list[int] = []  # the turns, counted from 0, that left the context after this one entered it
    reward: float = 0.0
    penalty: float = 0.0  # hidden from the model
    invalid_actions: int = 0  # how many were refused, beside those carried out
    process_rewards: dict[str, float] = {}  # by kind; only training rates actions

    # What the driver knows of the call. None where its backend does not say.
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cut: bool | None = None  # the reply reached the token limit
    entropy: float | None = None  # of the next-token distributions, in nats, summed over the reply's tokens

    @property
    def moves(self) -> list[str]:
        """What was carried out in the environment, each action with its arguments."""
        if self.memory_action:
            return []
        return [f"{call.name} {call.text}" for call in self.calls if not call.refused] if self.calls else self.actions


class Check(BaseModel):
    """One thing that the environment's verdict rests on. It is for people, and the model never sees it."""

    name: str
    wanted: str
    got: str = ""
    met: bool


class Window(BaseModel):
    """A context that holds only the last turns."""

    turns: int
    preamble: str  # the part of the prompt that stays; the observation before the oldest turn in view follows it


class Transcript(BaseModel):
    """A whole episode: enough to rebuild every context that the model saw."""

    format_version: Literal[1] = 1
    task: str
    kind: str | None = None
    instance: str
    rollout: int
    grade: str | None = None  # the instance's difficulty, in a graded set
    system: str | None = None
    prompt: str
    tools: list[str] = []  # the names of those that the model could call
    history: Window | None = None
    turns: list[Turn] = []
    stop_reason: StopReason | None = None
    success: bool = False
    answer: str | None = None  # the final one, in a task that asks a question
    metrics: dict[str, float] = {}  # the task's own figures for this episode; results hold the mean of each
    checks: list[Check] = []
    failure: str | None = None  # the cause, when the stop reason is FAILED

    @property
    def name(self) -> str:
        """How messages refer to this episode."""
        return f"{self.task} instance {self.instance!r}, rollout {self.rollout}"

    @property
    def score(self) -> float:
        """All rewards and penalties."""
        return sum(turn.reward + turn.penalty for turn in self.turns)

    def in_view(self, after: int | None = None) -> list[int]:
        """The numbers, from 0, of the turns that are still in the context after that many turns; by default, now."""
        numbers: list[int] = []
        for number, turn in enumerate(self.turns[:after]):
            numbers[max(len(numbers) - turn.popped, 0) :] = [number]
            if turn.dropped:
                numbers = [kept for kept in numbers if kept not in turn.dropped]
        return numbers

    def stack(self, after: int | None = None) -> list[Turn]:
        """The turns that `in_view` names."""
        return [self.turns[number] for number in self.in_view(after)]

    def context(self, after: int | None = None) -> list[Message]:
        """What the model sees after that many turns; by default, now."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        opening, turns, played = self.prompt, self.stack(after), self.turns[:after]
        if self.history and (oldest := len(played) - self.history.turns) > 0:
            opening = "\n\n".join(filter(None, [self.history.preamble, played[oldest - 1].observation]))
            turns = played[oldest:]
        messages.append({"role": "user", "content": opening})
        for turn in turns:
            # Some chat APIs refuse an empty message.
            messages.append({"role": "assistant", "content": turn.kept if turn.kept.strip() else "(no reply)"})
            messages.append({"role": "user", "content": turn.observation})
        return messages


def failures_in_words(failed: Sequence[Transcript], most: int = 5) -> str:
    """An indented line for each of the first few episodes, with its name and the cause."""
    lines = [f"  {transcript.name}: {transcript.failure}" for transcript in failed[:most]]
    if len(failed) > most:
        lines.append(f"  and {len(failed) - most} more, whose transcripts give their causes")
    return "\n".join(lines)
