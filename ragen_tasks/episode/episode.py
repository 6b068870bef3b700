"""One play of one instance."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ragen_tasks.episode.environment import Environment, Opening, State, StepResult
from ragen_tasks.episode.formats import Format
from ragen_tasks.episode.formats.base import Reading
from ragen_tasks.episode.formats.running import RunningTextFormat
from ragen_tasks.episode.instances import Columns
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY, Memory
from ragen_tasks.episode.outcome import Outcome, Score
from ragen_tasks.episode.prompt import PromptParts, joined, prompt_template
from ragen_tasks.episode.reasoning import after_reasoning, as_thought
from ragen_tasks.episode.room import room_left, room_rule
from ragen_tasks.episode.settings import EpisodeSettings
from ragen_tasks.episode.text import valid_unicode
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.toolbox.toolbox import DONE, Toolbox, ToolProvider, check_names
from ragen_tasks.episode.transcript import Message, StopReason, ToolCall, Transcript, Turn, map_texts
from ragen_tasks.errors import InputError, ServerError, raised_at
from ragen_tasks.user_code.blame import BadResult, BugWatch, Fault, Faults, in_words, is_infrastructure
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.utils.secrets import hide
from ragen_tasks.utils.threads import Slots, run_blocking

GO_AHEAD = "Go on."
_BROKEN_OFF = (StopReason.CONTEXT_OVERFLOW, StopReason.CODE_ERROR, StopReason.FAILED)
#: In `Episode.faults`, all that can end an episode: its environment, its agent and its outcome function.
OWN_CODE = "the task's code"


class SharedParts(NamedTuple):
    """What a task gives each of its episodes."""

    new_memory: Callable[[Opening], Memory]
    new_format: Callable[[Sequence[Tool]], Format]
    open_episodes: Slots
    runner: Runner  # of the environments
    bugs: BugWatch
    tools: Sequence[ToolProvider]
    outcome: Outcome | None
    agent: Callable[[Any], Any] | None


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
        instance: dict[str, Any],
        transcript: Transcript,
        environment: Environment,
        parts: SharedParts,
    ) -> None:
        self.settings, self.instance, self.transcript, self.environment = settings, instance, transcript, environment
        self.parts, self.agent, self.faults = parts, parts.agent, Faults(transcript.instance)
        sources = [tools.for_episode(instance) for tools in parts.tools]
        self.toolbox = Toolbox(sources, settings.max_tool_chars, self.faults)
        self.is_started = self._is_released = self._answers_questions = False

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
        return self.format.is_complete(reply)

    def counts(self) -> dict[str, float]:
        """How often things happened in this episode, for logs."""
        turns = self.transcript.turns
        counts: dict[str, float] = {
            "turns": len(turns),
            "malformed_replies": sum(not turn.well_formed for turn in turns),
            "pops": sum(turn.is_pop for turn in turns),
            "context_overflows": int(self.transcript.stop_reason is StopReason.CONTEXT_OVERFLOW),
        }
        for name, tool in (("backtracks", BACKTRACK), ("summaries", SUMMARY)):
            if tool in self.transcript.tools:
                counts[name] = sum(turn.memory_action == tool for turn in turns)
        return self.environment.counts(self.transcript) | counts

    async def reset(self) -> None:
        """Set the environment and the tools up, and write the prompt."""
        opening = await self.parts.runner.timed(self.environment.reset)
        _check_finite(opening.metrics)
        built_in, own = opening.tools, await self.toolbox.open()
        self.memory = self.parts.new_memory(replace(opening, tools=[*built_in, *own]))
        check_names(own, [*built_in, *self.memory.tools()])
        tools = {tool.name: tool for tool in [*built_in, *own, *self.memory.tools()]}
        for name in dict.fromkeys(self.settings.without_actions):
            if name not in tools or not tools.pop(name).is_note:
                raise InputError(f"`without_actions` names {name}, which this task and its memory lack. Remove it.")
        self.format = self.parts.new_format(sorted(tools.values(), key=lambda tool: tool.is_final))
        self._answers_questions = any(tool.is_final for tool in built_in)

        transcript = self.transcript
        transcript.prompt = self._prompt(opening, self._shown(self.environment.state(0, is_over=False)))
        transcript.history = self.memory.window(self._prompt(opening, state=""))
        transcript.running_text = self.settings.running_text
        transcript.tools, transcript.tool_schemas = list(self.format.tools), self.format.schemas()
        transcript.metrics.update(opening.metrics)
        self.is_started = True

    def read(self, reply: str | None) -> tuple[Turn, Reading]:
        """Begin a turn: record the reply, and find the calls in it, for `act`."""
        if self.done:
            raise RuntimeError("This episode is over; check `done` before `step`.")
        reply = valid_unicode(reply or "")
        reading = self.format.read(self.format.with_think_tags(reply))
        kept = reading.kept
        if not self.format.keeps_reasoning:
            kept = as_thought(kept) if self.memory.needs_notes else (after_reasoning(kept) or "").strip()
        turn = Turn(reply=reply, kept=kept, well_formed=bool(reading.calls), written_calls=list(reading.written_calls))
        self.transcript.turns.append(turn)
        return turn, reading

    async def act(self, turn: Turn, reading: Reading) -> None:
        """Complete the turn that `read` began."""
        played, calls = len(self.transcript.turns), reading.calls
        is_last_turn = played >= self.max_turns
        if calls and self.format.tools[calls[0].name].is_note:
            turn.memory_action, turn.note = calls[0].name, calls[0].text
            result = StepResult(actions=[calls[0].name], results=[""])
        else:
            result = await self._carry_out(calls, is_last_turn)
        self._record(turn, result)

        is_over = is_last_turn or result.stop_reason is not None
        self._observe(turn, reading, result, self.environment.state(played, is_over))
        self._forget(turn)
        if is_over:
            self.end(result.stop_reason or StopReason.TURN_LIMIT)
        elif self.settings.show_room:
            turn.add_to_observation(room_left(self.transcript, self._capacity))

    async def act_for_agent(self, turn: Turn, call: ToolCall) -> str:
        """Carry out one call that an agent makes by itself, add it to `turn`, and give what answers it."""
        result = await self._carry_out([call], is_last_turn=False)
        self._record(turn, result)
        played = min(len(self.transcript.turns), self.max_turns - 1)
        state = self.environment.state(played, is_over=result.stop_reason is not None)
        answer = self.format.escape(joined("\n\n", *result.results, result.feedback))
        answer = joined("\n\n", answer, self._shown(state))
        turn.observation = joined("\n\n", turn.observation, answer)
        self.transcript.stop_reason = result.stop_reason  # `end` follows once the agent has returned
        return answer

    def end(self, reason: StopReason, failure: str | None = None) -> None:
        """Record why the episode ended. One that was broken off is no success, whatever it had earned by then."""
        transcript = self.transcript
        transcript.stop_reason, transcript.failure = reason, failure and hide(valid_unicode(failure))
        if reason in _BROKEN_OFF:
            transcript.success = False
        if self.is_started:
            self.environment.finish(transcript)
            if self.memory.tools():
                transcript.metrics["pops"] = float(sum(turn.is_pop for turn in transcript.turns))

    @contextmanager
    def blaming(self, code: str) -> Iterator[None]:
        """An error within this ends the episode, as the model's or as an infrastructure error.

        An `InputError` is a mistake in the task's settings that every episode would meet, so it is passed on.

        Args:
            code: What runs, such as "the agent".
        """
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = in_words(code, error) + (" (step_timeout)" if isinstance(error, TookTooLong) else "")
            if is_infrastructure(error) or not self.transcript.turns:
                self.end(StopReason.FAILED, cause)
            else:
                self.faults.note(OWN_CODE, Fault.of(f"{type(error).__name__} {raised_at(error)}", error))
                self.end(StopReason.CODE_ERROR, cause)

    async def grade(self) -> None:
        """Let the task's own outcome, if it has one, replace the environment's rewards, once the episode has ended."""
        transcript, outcome, score = self.transcript, self.parts.outcome, Score(0.0)
        if outcome is None or transcript.stop_reason in (None, StopReason.FAILED):
            return
        if transcript.stop_reason is not StopReason.CODE_ERROR:
            with self.blaming(outcome.name):
                score = await outcome(transcript, self.instance)
        if transcript.stop_reason is StopReason.FAILED:
            return
        for turn in transcript.turns:
            turn.reward = score.reward if turn is transcript.turns[-1] else 0.0
        transcript.metrics["outcome"] = score.reward
        if score.success is not None:
            transcript.success = score.success
        elif self._answers_questions:  # a game keeps its own verdict. So far, success is an exact match
            transcript.success = score.reward >= 1 or (transcript.success and score.reward > 0)
        transcript.success &= transcript.stop_reason not in _BROKEN_OFF

    async def release(self) -> None:
        """Close the environment and the tools, if that has not been done."""
        if not self._is_released:
            self._is_released = True
            try:
                await self.parts.runner.timed(self.environment.close)
            finally:
                await self.toolbox.close()

    # The blocking interface. An environment's exceptions reach the caller.

    def step(self, reply: str | None) -> None:
        """Play one turn. An empty, null or malformed reply only uses the turn up."""
        run_blocking(self.take_turn(reply))

    async def take_turn(self, reply: str | None) -> None:
        """`step` as a coroutine."""
        try:
            await self.act(*self.read(reply))
        except ServerError as error:
            self.end(StopReason.FAILED, str(error))
        if self.done:
            await self.grade()
            await self.release()

    def stop(self, reason: StopReason) -> None:
        """End the episode and close it, as when its context no longer fits."""
        self.end(reason)
        if self.parts.outcome:
            run_blocking(self.grade())
        self.close()

    def fail(self, cause: str) -> None:
        """End the episode with an infrastructure error, and close it. It has no score."""
        self.end(StopReason.FAILED, cause)
        self.close()

    def close(self) -> None:
        """Free what the episode holds. One that ends does so by itself."""
        if not self._is_released:
            run_blocking(self.release())

    @property
    def _capacity(self) -> int:
        return self.settings.max_context_tokens - self.settings.max_tokens

    def _prompt(self, opening: Opening, state: str) -> str:
        settings, syntax = self.settings, self.format
        instructions = (settings.instructions or "").strip() or opening.instructions
        rules, explanation = syntax.escape(opening.rules), ""
        in_view = joined("\n", self.memory.rules(), room_rule(self._capacity) if settings.show_room else "")
        if settings.prompt == "full":
            explanation = joined("\n", syntax.explain(joined("\n", instructions, rules)), in_view)
        default = self._own_prompt() or joined("\n\n", explanation, syntax.escape(opening.question))
        if settings.prompt_template is None:
            return joined("\n\n", default, state)
        essentials = {name: syntax.escape(text) for name, text in opening.essentials.items()}
        parts = PromptParts(
            default=default,
            instructions=instructions,
            rules=rules,
            format=joined("\n", syntax.explain("").strip(), in_view),
            question=essentials.get("question", ""),
            passages=essentials.get("passages", ""),
            state=state,
            max_turns=settings.max_turns,
            row=Columns(map_texts(self.instance.get("row", self.instance), syntax.escape)),
        )
        return prompt_template(settings.prompt_template).render(parts, essentials, self.transcript.instance)

    def _own_prompt(self) -> str | None:
        """The instance's, if it is written for this format and the task's settings ask for no other."""
        prompt = self.instance.get("prompt")
        if not isinstance(prompt, str) or self.settings.instructions or self.settings.prompt == "short":
            return None
        return self.format.adopt(prompt, self.transcript.system)

    async def _carry_out(self, calls: Sequence[ToolCall], is_last_turn: bool) -> StepResult:
        """The user's tools run one after another, and then the environment gets its calls. Each gets a result."""
        own = [await self.toolbox.run(call) for call in calls if call.name in self.toolbox]
        others = [call for call in calls if call.name not in self.toolbox]
        step = partial(self.environment.step, others, is_last_turn)
        result = await self.parts.runner.timed(step) if others or not own else StepResult()
        of_own, of_others = (str(call.data["result"]) for call in own), iter(result.results)
        return replace(
            result,
            results=[next(of_own if call.name in self.toolbox else of_others, "") for call in calls],
            calls=[*own, *result.calls],
            actions=[*(call.name for call in own if not call.refused), *result.actions],
        )

    def _observe(self, turn: Turn, reading: Reading, result: StepResult, state: State | None) -> None:
        """Write what answers the reply: each call's result, then the feedback and the state."""
        results = [self.format.escape(text) for text in result.results]
        ending = joined("\n\n", self.format.escape(result.feedback), self._shown(state))
        if isinstance(self.format, RunningTextFormat):
            if not reading.calls:
                turn.observation = self.format.as_observation(self.settings.retry_note or self.format.reminder(), False)
            elif not turn.memory_action and result.stop_reason is None and len(self.transcript.turns) < self.max_turns:
                turn.observation = self.format.as_observation(joined("\n\n", *results, ending), is_result=True)
            return
        if state is None and turn.memory_action:
            ending = GO_AHEAD
        if not turn.written_calls:
            turn.observation = joined("\n\n", *results, ending)
            if not (turn.observation or reading.calls or state):
                turn.observation = self.format.reminder()
            return
        carried_out = [call for call in turn.written_calls if not call.result]
        for call, text in zip(carried_out, results, strict=True):
            call.result = text
        turn.invalid_actions += len(turn.written_calls) - len(carried_out) + reading.unreadable_calls
        unread = "One of your calls could not be read." if reading.unreadable_calls else ""
        last = turn.written_calls[-1]
        last.result = joined("\n\n", last.result, unread, ending)
        for call in turn.written_calls:
            call.result = call.result or DONE
        turn.observation = joined("\n\n", *(call.result for call in turn.written_calls))

    def _record(self, turn: Turn, result: StepResult) -> None:
        _check_finite({"reward": result.reward, "penalty": result.penalty, **result.metrics})
        turn.calls += result.calls
        turn.actions += result.actions
        turn.invalid_actions += sum(call.refused for call in result.calls)
        turn.reward += result.reward
        turn.penalty += result.penalty
        self.transcript.metrics.update(result.metrics)
        if result.success is not None:
            self.transcript.success = result.success
        if result.answer is not None:
            self.transcript.answer = result.answer

    def _forget(self, turn: Turn) -> None:
        turns = self.transcript.turns
        stack = self.transcript.stack(len(turns) - 1)
        turn.popped, turn.popped_result = self.memory.pops(stack, turn), self.memory.pops_result(stack, turn)
        in_view = self.transcript.in_view()
        turn.dropped = [in_view[place] for place in self.memory.drops([turns[number] for number in in_view])]

    def _shown(self, state: State | None) -> str:
        if state is None:
            return ""
        text = self.format.escape(state.text)
        request = self.format.request(state.actions_allowed) if state.actions_allowed else ""
        return f"{text}\n{request}" if request else text


def _check_finite(figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise BadResult(f"the environment gave the {name} {value}, which is not finite")
