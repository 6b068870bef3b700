"""One play of one instance."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ragen_tasks.episode.environment import Environment, Opening, State, StepResult, Tool
from ragen_tasks.episode.formats import Format
from ragen_tasks.episode.formats.parsing import parse_reply
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY, Memory
from ragen_tasks.episode.settings import EpisodeSettings
from ragen_tasks.episode.text import valid_unicode
from ragen_tasks.episode.transcript import Message, StopReason, ToolCall, Transcript, Turn
from ragen_tasks.errors import ServerError
from ragen_tasks.utils.threads import Slots, run_blocking

GO_AHEAD = "Go on."


class RewardNotFinite(ValueError):
    """An environment gave NaN or infinity as a reward or a metric."""


class TaskSlots(NamedTuple):
    """How many episodes of one task may do something at once."""

    open_episodes: Slots
    running_calls: Slots


class Episode:
    """An environment, a memory and a format, and the transcript that they write. It does no model I/O.

    `rollout` plays it with the coroutines here. A plain loop can play it with `messages`, `step` and `done`.
    `Task.episode` makes one.
    """

    # The environment says at its reset which tools there are, so these exist from then on.
    memory: Memory
    format: Format

    def __init__(
        self,
        settings: EpisodeSettings,
        transcript: Transcript,
        environment: Environment,
        new_memory: Callable[[Opening], Memory],
        new_format: Callable[[Sequence[Tool]], Format],
        slots: TaskSlots,
    ) -> None:
        self.settings, self.transcript, self.environment, self.slots = settings, transcript, environment, slots
        self._new_memory, self._new_format = new_memory, new_format
        self.is_started = self._is_released = False

    @property
    def done(self) -> bool:
        """Whether the episode has ended."""
        return self.transcript.stop_reason is not None

    @property
    def max_turns(self) -> int:
        """How many replies it may have."""
        return self.settings.max_turns

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that hold an action."""
        return self.format.tags

    def messages(self) -> list[Message]:
        """What the model sees now."""
        return self.format.messages(self.transcript)

    def is_complete(self, reply: str) -> bool:
        """Whether `reply` holds one of `tags`, closed and outside reasoning."""
        return parse_reply(reply, self.tags).block is not None

    def counts(self) -> dict[str, float]:
        """How often things happened in this episode, for logs."""
        turns = self.transcript.turns
        counts: dict[str, float] = {
            "turns": len(turns),
            "malformed_replies": sum(not turn.well_formed for turn in turns),
            "pops": sum(turn.popped > 0 for turn in turns),
            "context_overflows": int(self.transcript.stop_reason is StopReason.CONTEXT_OVERFLOW),
        }
        for name, tool in (("backtracks", BACKTRACK), ("summaries", SUMMARY)):
            if tool in self.transcript.tools:
                counts[name] = sum(turn.memory_action == tool for turn in turns)
        return self.environment.counts(self.transcript) | counts

    async def reset(self) -> None:
        """Set the environment up, and write the prompt."""
        opening = await self.environment.reset()
        _check_finite(opening.metrics)
        self.memory = self._new_memory(opening)
        tools = {tool.name: tool for tool in [*opening.tools, *self.memory.tools()]}
        self.format = self._new_format(sorted(tools.values(), key=lambda tool: tool.is_final))

        explanation = ""
        if self.settings.prompt == "full":
            rules = _joined("\n", opening.instructions, self.format.escape(opening.rules))
            explanation = _joined("\n", self.format.explain(rules), self.memory.rules())
        preamble = _joined("\n\n", explanation, self.format.escape(opening.question))
        transcript = self.transcript
        transcript.prompt = _joined("\n\n", preamble, self._shown(self.environment.state(0, is_over=False)))
        transcript.history = self.memory.window(preamble)
        transcript.tools = list(self.format.tools)
        transcript.metrics.update(opening.metrics)
        self.is_started = True

    def read(self, reply: str | None) -> tuple[Turn, Sequence[ToolCall]]:
        """Begin a turn: record the reply, and give the calls in it, for `act`."""
        if self.done:
            raise RuntimeError("This episode is over; check `done` before `step`.")
        reply = valid_unicode(reply or "")
        kept, calls = self.format.read(reply)
        turn = Turn(reply=reply, kept=kept, well_formed=bool(calls))
        self.transcript.turns.append(turn)
        return turn, calls

    async def act(self, turn: Turn, calls: Sequence[ToolCall]) -> None:
        """Complete the turn that `read` began."""
        played = len(self.transcript.turns)
        is_last_turn = played >= self.max_turns
        if calls and self.format.tools[calls[0].name].is_note:
            turn.memory_action, turn.note = calls[0].name, calls[0].text
            result = StepResult(actions=[calls[0].name])
        else:
            result = await self.environment.step(calls, is_last_turn)
        self._record(turn, result)

        is_over = is_last_turn or result.stop_reason is not None
        state = self.environment.state(played, is_over)
        turn.observation = _joined("\n\n", self.format.escape(result.feedback), self._shown(state))
        if state is None and turn.memory_action:
            turn.observation = GO_AHEAD
        elif state is None and not (calls or result.feedback):
            turn.observation = self.format.reminder()
        self._forget(turn)
        if is_over:
            self.end(result.stop_reason or StopReason.TURN_LIMIT)

    def end(self, reason: StopReason, failure: str | None = None) -> None:
        """Record why the episode ended. One that was broken off is no success, whatever it had earned by then."""
        transcript = self.transcript
        transcript.stop_reason, transcript.failure = reason, failure and valid_unicode(failure)
        if reason in (StopReason.CONTEXT_OVERFLOW, StopReason.FAILED):
            transcript.success = False
        if self.is_started:
            self.environment.finish(transcript)
            if self.memory.tools():
                transcript.metrics["pops"] = float(sum(turn.popped > 0 for turn in transcript.turns))

    async def release(self) -> None:
        """Close the environment, if that has not been done."""
        if not self._is_released:
            self._is_released = True
            await self.environment.close()

    # The blocking interface. It has no time limit, and an environment's exceptions reach the caller.

    def step(self, reply: str | None) -> None:
        """Play one turn. An empty, null or malformed reply only uses the turn up."""
        run_blocking(self.take_turn(reply))

    async def take_turn(self, reply: str | None) -> None:
        """`step` as a coroutine."""
        try:
            async with self.slots.running_calls:
                await self.act(*self.read(reply))
        except ServerError as error:
            self.end(StopReason.FAILED, str(error))
        if self.done:
            await self.release()

    def stop(self, reason: StopReason) -> None:
        """End the episode and close it, as when its context no longer fits."""
        self.end(reason)
        self.close()

    def fail(self, cause: str) -> None:
        """End the episode with an infrastructure error, and close it. It has no score."""
        self.end(StopReason.FAILED, cause)
        self.close()

    def close(self) -> None:
        """Free what the episode holds. One that ends does so by itself."""
        if not self._is_released:
            run_blocking(self.release())

    def _record(self, turn: Turn, result: StepResult) -> None:
        _check_finite({"reward": result.reward, "penalty": result.penalty, **result.metrics})
        turn.calls, turn.actions = result.calls, result.actions
        turn.invalid_actions = sum(call.refused for call in result.calls)
        turn.reward, turn.penalty = result.reward, result.penalty
        self.transcript.metrics.update(result.metrics)
        if result.success is not None:
            self.transcript.success = result.success
        if result.answer is not None:
            self.transcript.answer = result.answer

    def _forget(self, turn: Turn) -> None:
        turns = self.transcript.turns
        turn.popped = self.memory.pops(self.transcript.stack(len(turns) - 1), turn)
        in_view = self.transcript.in_view()
        turn.dropped = [in_view[place] for place in self.memory.drops([turns[number] for number in in_view])]

    def _shown(self, state: State | None) -> str:
        if state is None:
            return ""
        text = self.format.escape(state.text)
        return f"{text}\n{self.format.request(state.actions_allowed)}" if state.actions_allowed else text


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))


def _check_finite(figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise RewardNotFinite(f"the environment gave the {name} {value}, which is not finite")
