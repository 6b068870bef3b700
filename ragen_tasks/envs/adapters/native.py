"""Games that explain themselves, read a reply in their own way, and reward it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import PositiveInt, model_validator

from ragen_tasks.envs.adapters.base import AdapterSpec, AdapterTask, SuccessRule
from ragen_tasks.envs.games.environment import MOVE, GameEnvironment
from ragen_tasks.episode import Format, Opening, State, StepResult, StopReason, Tool, ToolCall
from ragen_tasks.episode.formats.base import GO_AHEAD, wording_of
from ragen_tasks.episode.parts import format_class, memory_class
from ragen_tasks.errors import InputError


class Intro(NamedTuple):
    """What a game says before the first move."""

    rules: str
    setup: str = ""  # what else must stay in view, whatever the memory
    state: str | None = None  # None if it shows none


class Move(NamedTuple):
    """What a game made of one reply."""

    action: str  # the part of the reply that it read
    is_valid: bool
    feedback: str
    state: str | None  # None where it is as before
    reward: float
    is_over: bool
    info: Mapping[str, Any]  # for the `success` rule


class NativeSpec(AdapterSpec):
    """The keys of `gem`, `textarena` and `openenv` tasks."""

    #: Whether the game finds its move in a reply that starts with notes.
    skips_notes: ClassVar[bool] = False

    format: str = "raw"
    version: PositiveInt = 1
    rollouts: PositiveInt = 4
    max_turns: PositiveInt = 100
    max_context_tokens: PositiveInt = 8192

    @model_validator(mode="after")
    def _be_playable(self) -> "NativeSpec":
        if memory_class(self).needs_notes and self.format == "raw" and not self.skips_notes:
            raise ValueError(
                f"under `memory: {self.memory}` a reply starts with notes, which the game would read as its move. "
                "Set `format: tags`"
            )
        return self


class NativeEnvironment(GameEnvironment[NativeSpec]):
    """Its game has `reset(seed) -> Intro`, `step(text) -> Move` and `close()`, and gets one move a turn.

    A malformed reply reaches the game as an empty one, so the game's own penalty applies.
    """

    def _reset(self) -> Any:
        return self.env.reset(self._instance["seed"])

    def _opening(self, first: Intro) -> Opening:
        spec, (rules, setup, self._state) = self._spec, first
        self._success = SuccessRule(spec.success)
        if spec.prompt == "short" and not (setup or self._state):
            raise InputError(f"{spec.task}: without its rules, this game's prompt is empty. Remove `prompt: short`.")
        example = None if spec.format == "raw" else "".join(wording_of(spec).samples.get("native", ()))
        return Opening(
            [Tool(MOVE, "action", example=example)],
            rules=rules,
            question=setup,
            essentials={"question": setup} if setup else {},
            has_state=self._state is not None,
        )

    async def step(self, calls: Sequence[ToolCall], is_last_turn: bool) -> StepResult:
        move: Move = await self._run(partial(self.env.step, calls[0].text if calls else ""))
        if move.state is not None:
            self._state = move.state
        call = ToolCall(name=MOVE, arguments={"action": move.action}, refused=not move.is_valid)
        return StepResult(
            feedback=move.feedback or ("" if self._state else GO_AHEAD),
            calls=[call] if calls else [],
            actions=[move.action] if calls and move.is_valid else [],
            reward=move.reward,
            success=self._success.after_step(move.reward, move.is_over, move.info),
            stop_reason=StopReason.FINISHED if move.is_over else None,
        )

    def state(self, turns_played: int, is_over: bool) -> State | None:
        return State(self._state) if self._state else None


S = TypeVar("S", bound=NativeSpec)


class NativeTask(AdapterTask[S]):
    """Its replies may reason before their move."""

    def new_format(self, tools: Sequence[Tool]) -> Format:
        return format_class(self.spec)(tools, think=True)
