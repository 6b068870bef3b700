"""The record of an episode. Its JSON is a stored format: raise `format_version` when old files need migrating."""

from enum import Enum
from typing import Literal

from pydantic import BaseModel

Message = dict[str, str]  # "role" and "content"


class StopReason(str, Enum):
    """Why an episode ended."""

    FINISHED = "finished"  # the game ended, or the agent gave its conclusion
    TURN_LIMIT = "turn_limit"
    ACTION_LIMIT = "action_limit"
    CONTEXT_OVERFLOW = "context_overflow"
    FAILED = "failed"  # a server or retriever failed, which is not the model's fault: the episode has no score


class Turn(BaseModel):
    """One reply and what came of it."""

    reply: str  # all that the model wrote
    kept: str  # the part that stays in its context
    well_formed: bool
    actions: list[str] = []  # those that were carried out
    observation: str = ""  # the user message that answers the reply; empty after a conclusion
    popped: int = 0  # how many earlier turns left the context before this one entered it
    reward: float = 0.0
    penalty: float = 0.0  # hidden from the model
    invalid_actions: int = 0  # how many were refused, beside those carried out
    process_rewards: dict[str, float] = {}  # by kind; only training rates actions

    # What the driver knows of the call. None where its backend does not say.
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cut: bool | None = None  # the reply reached the token limit
    entropy: float | None = None  # of the next-token distributions, in nats, summed over the reply's tokens


class Window(BaseModel):
    """A context that holds only the last turns."""

    turns: int
    preamble: str  # the part of the prompt that stays; the observation before the oldest turn in view follows it


class Transcript(BaseModel):
    """A whole episode: enough to rebuild every context that the model saw."""

    format_version: Literal[1] = 1
    task: str
    instance: str
    rollout: int
    grade: str | None = None  # the instance's difficulty, in a graded set
    system: str | None = None
    prompt: str
    history: Window | None = None
    turns: list[Turn] = []
    stop_reason: StopReason | None = None
    success: bool = False
    metrics: dict[str, float] = {}  # the task's own figures for this episode; results hold the mean of each
    failure: str | None = None  # the cause, when the stop reason is FAILED

    @property
    def score(self) -> float:
        """All rewards and penalties."""
        return sum(turn.reward + turn.penalty for turn in self.turns)

    def stack(self, after: int | None = None) -> list[Turn]:
        """The turns that are still in the context after that many turns; by default, now."""
        stack: list[Turn] = []
        for turn in self.turns[:after]:
            stack[len(stack) - turn.popped :] = [turn]
        return stack

    def context(self, after: int | None = None) -> list[Message]:
        """What the model sees after that many turns; by default, now."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        opening, turns = self.prompt, self.stack(after)
        if self.history and (dropped := len(turns) - self.history.turns) > 0:
            opening = "\n\n".join(filter(None, [self.history.preamble, turns[dropped - 1].observation]))
            turns = turns[dropped:]
        messages.append({"role": "user", "content": opening})
        for turn in turns:
            # Some chat APIs refuse an empty message.
            messages.append({"role": "assistant", "content": turn.kept if turn.kept.strip() else "(no reply)"})
            messages.append({"role": "user", "content": turn.observation})
        return messages
