"""What the adapters share: games that explain themselves, read a reply in their own way, and reward it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from ragen_tasks.envs.adapters.seeds import SeedSettings
from ragen_tasks.envs.adapters.success import SuccessRule
from ragen_tasks.envs.games.environment import MOVE
from ragen_tasks.episode import (
    Environment,
    Format,
    Instance,
    Opening,
    Split,
    State,
    StepResult,
    StopReason,
    Task,
    Tool,
    ToolCall,
)
from ragen_tasks.episode.formats.base import GO_AHEAD
from ragen_tasks.episode.parts import format_class, memory_class
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec


class Intro(NamedTuple):
    """What a game says before the first move."""

    rules: str
    setup: str = ""  # what else must stay in view, whatever the memory
    state: str = ""


class Move(NamedTuple):
    """What a game made of one reply."""

    action: str  # the part of the reply that it read
    is_valid: bool
    feedback: str
    state: str | None  # None where it is as before
    reward: float
    is_over: bool
    info: Mapping[str, Any]  # for the `success` rule


class AdapterSpec(SeedSettings, TaskSpec):
    """The keys of `gem`, `textarena` and `openenv` tasks."""

    #: Whether the game finds its move in a reply that starts with notes.
    skips_notes: ClassVar[bool] = False

    env_id: str
    env: dict[str, Any] = Field(default_factory=dict)
    success: str = "info.success"

    format: str = "raw"
    version: PositiveInt = 1
    rollouts: PositiveInt = 4
    temperature: NonNegativeFloat = 0.5
    max_turns: PositiveInt = 100
    max_tokens: PositiveInt = 400
    max_context_tokens: PositiveInt = 8192

    @model_validator(mode="after")
    def _be_playable(self) -> "AdapterSpec":
        SuccessRule(self.success)
        if memory_class(self).needs_notes and self.format == "raw" and not self.skips_notes:
            raise ValueError(
                f"under `memory: {self.memory}` a reply starts with notes, which the game would read as its move. "
                "Set `format: tags`"
            )
        return self


class AdapterEnvironment(Environment):
    """One move a turn. A malformed reply reaches the game as an empty one, so the game's own penalty applies."""

    def __init__(self, spec: AdapterSpec) -> None:
        self._spec, self._success = spec, SuccessRule(spec.success)
        self._state, self._total = "", 0.0

    @abstractmethod
    async def start(self) -> Intro:
        """Open the game."""

    @abstractmethod
    async def play(self, text: str) -> Move:
        """Give it a reply."""

    async def reset(self) -> Opening:
        spec = self._spec
        rules, setup, self._state = await self.start()
        if spec.prompt == "short" and not (setup or self._state):
            raise InputError(f"{spec.task}: without its rules, this game's prompt is empty. Remove `prompt: short`.")
        example = None if spec.format == "raw" else "your move, written as the rules say"
        return Opening(
            [Tool(MOVE, "action", example=example)],
            rules=rules,
            question=setup,
            essentials={"question": setup} if setup else {},
            has_state=self.has_state(),
        )

    def has_state(self) -> bool:
        """Whether the game shows one. It is asked after `start`."""
        return bool(self._state)

    async def step(self, calls: Sequence[ToolCall], is_last_turn: bool) -> StepResult:
        move = await self.play(calls[0].text if calls else "")
        if move.state is not None:
            self._state = move.state
        self._total = round(self._total + move.reward, 10)
        call = ToolCall(name=MOVE, arguments={"action": move.action}, refused=not move.is_valid)
        return StepResult(
            feedback=move.feedback or ("" if self._state else GO_AHEAD),
            calls=[call] if calls else [],
            actions=[move.action] if calls and move.is_valid else [],
            reward=move.reward,
            success=self._success.holds(self._total, move.is_over, move.info),
            stop_reason=StopReason.FINISHED if move.is_over else None,
        )

    def state(self, turns_played: int, is_over: bool) -> State | None:
        return State(self._state) if self._state else None


S = TypeVar("S", bound=AdapterSpec)


class AdapterTask(Task[S]):
    """An instance is a seed."""

    def instances(self, split: Split) -> list[Instance]:
        return self.spec.seeded_instances(split)

    def new_format(self, tools: Sequence[Tool]) -> Format:
        return format_class(self.spec)(tools, think=True)
