"""What can be done in an episode, what comes back, and the reward."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import StopReason, ToolCall, Transcript


@dataclass(frozen=True)
class Opening:
    """What an environment says of itself after a reset. The prompt is made of this and of its first state."""

    tools: Sequence[Tool]
    instructions: str = ""  # the task author's words, which are shown as they are
    rules: str = ""  # follows them. Like all other text of an environment, it is escaped
    question: str = ""  # follows the explanation of the format
    essentials: dict[str, str] = field(default_factory=dict)  # texts that a `prompt_template` must show, by variable
    has_state: bool = False  # whether `Environment.state` gives one
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    """What an environment looks like now."""

    text: str
    actions_allowed: int = 0  # in the next reply. With 0, the model is not asked for any
    position: str | None = None  # the text without its counters, if it has any. GiGPO compares the steps from one


@dataclass
class StepResult:
    """What came of the calls of one reply."""

    feedback: str = ""  # the observation starts with this, and ends with the state
    results: list[str] = field(default_factory=list)  # in its place, an answer to each call, in their order
    calls: list[ToolCall] = field(default_factory=list)  # those that were tried, with their data
    actions: list[str] = field(default_factory=list)  # a short name for each call that was carried out
    reward: float = 0.0
    penalty: float = 0.0  # hidden from the model
    success: bool | None = None  # None leaves the verdict as it was
    answer: str | None = None  # the final answer, if this was one
    stop_reason: StopReason | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # these replace earlier values


class Environment(ABC):
    """The world of one episode. It knows nothing of how replies are written, or of what stays in the context."""

    @abstractmethod
    async def reset(self) -> Opening:
        """Set the instance up. It is called once, before anything else."""

    @abstractmethod
    async def step(self, calls: Sequence[ToolCall], is_last_turn: bool) -> StepResult:
        """Carry out the calls of one reply. There are none if it was malformed.

        Args:
            calls: In order. Each names one of the opening's tools that is no note.
            is_last_turn: No reply will follow, so work that only a reply could use may be left out.
        """

    def state(self, turns_played: int, is_over: bool) -> State | None:
        """What every observation ends with, so that it is in view after a pop too. None if there is no state."""
        return None

    def finish(self, transcript: Transcript) -> None:  # noqa: B027 (optional)
        """Add the metrics that need the whole episode, however it ended."""

    def counts(self, transcript: Transcript) -> dict[str, float]:
        """How often things happened, for a training run's logs."""
        return {}

    async def close(self) -> None:  # noqa: B027 (optional)
        """Free what the environment holds. It is called once, also after a call that raised or was cancelled."""
