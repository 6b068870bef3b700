"""One play of one instance."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.episode.editor import Editor
from ragen_tasks.episode.encoding import Prompt, with_prefill
from ragen_tasks.episode.environment import Environment, Opening, StepResult
from ragen_tasks.episode.formats import Format
from ragen_tasks.episode.formats.base import Reading, wording_of
from ragen_tasks.episode.instances import Columns
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY, Memory
from ragen_tasks.episode.outcome import Outcome, Score
from ragen_tasks.episode.policy import Policy, Reply, Script
from ragen_tasks.episode.prefix_cache import PrefixCache
from ragen_tasks.episode.prompt import PromptParts, joined, prompt_template
from ragen_tasks.episode.room import Room, room_rule
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.tools.toolbox import Toolbox, ToolProvider, check_names
from ragen_tasks.episode.transcript import Message, StopReason, ToolCall, Transcript, Turn, Window, map_texts
from ragen_tasks.errors import InputError, ServerError, raised_at
from ragen_tasks.settings.spec import TaskSpec
from ragen_tasks.user_code.blame import BadResult, BugWatch, Fault, Faults, in_words, is_infrastructure
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.utils.secrets import hide
from ragen_tasks.utils.threads import Slots, run_blocking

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
    """An environment, a memory and a format, and the transcript that they write. `Task.episode` makes one.

    A turn has three steps: `ask` the policy, `record` its reply, and `carry_out` the calls. `take_turn` joins the last
    two, and an agent makes its own calls. A plain loop can play with `messages`, `step` and `done`.
    """

    # The environment says at its reset which tools there are, so these exist from then on.
    memory: Memory
    format: Format

    def __init__(
        self,
        settings: TaskSpec,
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
        self.replies = 0
        self._room, self._cache = Room(transcript, self._capacity), PrefixCache()
        self._error: Exception | None = None  # that ended it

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

    @property
    def asked(self) -> str | None:
        """The tag of the note that the memory has asked for, if the next reply is to be one."""
        return self.transcript.turns[-1].asks if self.transcript.turns else None

    def messages(self) -> list[Message]:
        """What the model sees now."""
        return self.format.messages(self.transcript)

    def prompt_for(self, policy: Policy) -> Prompt:
        """Those messages and the start of the reply, as the policy encodes them."""
        transcript = self.transcript
        if transcript.examples and not transcript.turns:
            transcript.example_tokens = policy.example_tokens(transcript.examples)
        prefill = None if self.asked else transcript.prefill
        return policy.encode(with_prefill(self.messages(), prefill), transcript.tool_schemas)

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
        self.memory.room, self._editor = self._room, Editor(self.memory, self.format, self.transcript)
        self._answers_questions = any(tool.is_final for tool in built_in)

        transcript = self.transcript
        self.format.begin(transcript, self.settings)
        transcript.prompt = self._prompt(opening, self.format.show(self.environment.state(0, is_over=False)))
        if self.memory.state_before is not None:
            transcript.history = Window(turns=self.memory.state_before, preamble=self._prompt(opening, state=""))
        transcript.metrics.update(opening.metrics)
        self.is_started = True

    async def ask(self, policy: Policy, prompt: Prompt) -> Reply | None:
        """The policy's reply, which is an overflow if a complete one would not fit. None if play cannot go on."""
        allowed = self.settings.max_context_tokens + self.transcript.example_tokens
        limit = min(allowed, policy.context_limit or math.inf) - self.settings.max_tokens
        if prompt.ids is not None and len(prompt.ids) > limit:
            return Reply(overflow=True)
        reply = await policy.reply(prompt, self)
        if reply and reply.failure:
            self.end(StopReason.FAILED, reply.failure)
        if reply is None or reply.failure:
            return None
        counted = reply.prompt_tokens if prompt.ids is None else len(prompt.ids)  # a chat API tells it only now
        overflow = reply.overflow or (counted or 0) > limit
        if not (overflow or isinstance(policy, Script)):  # a replay lacks the prompts as the model had them
            self.transcript.uncached_input_tokens = self._cache.add(prompt, counted)
        return reply._replace(prompt_tokens=counted, overflow=overflow)

    def record(self, reply: Reply, **fields: Any) -> None:
        """Begin a turn. `fields` are those of `Turn` that say how the reply was read."""
        fields |= {name: getattr(reply, name) for name in ("prompt_tokens", "reply_tokens", "cut", "entropy", "native")}
        if len(self.transcript.turns) > self.replies:  # it holds the calls that an agent made before any request
            self.transcript.amend(-1, reply=valid_unicode(reply.text), **fields)
        else:
            self.transcript.turns.append(Turn(reply=valid_unicode(reply.text), **fields))
        self.replies += 1

    async def carry_out(self, calls: Sequence[ToolCall], number: int = -1, is_last_turn: bool = False) -> StepResult:
        """Make calls, and add what they earn to a turn. The user's tools run first, and then the environment."""
        own = [await self.toolbox.run(call) for call in calls if call.name in self.toolbox]
        others = [call for call in calls if call.name not in self.toolbox]
        step = partial(self.environment.step, others, is_last_turn)
        result = await self.parts.runner.timed(step) if others or not own else StepResult()
        _check_finite({"reward": result.reward, "penalty": result.penalty, **result.metrics})

        transcript, made = self.transcript, [*own, *result.calls]
        turn = transcript.turns[number]
        transcript.amend(
            number,
            calls=[*turn.calls, *made],
            actions=[*turn.actions, *(call.name for call in own if not call.refused), *result.actions],
            invalid_actions=turn.invalid_actions + sum(call.refused for call in made),
            reward=turn.reward + result.reward,
            penalty=turn.penalty + result.penalty,
        )
        transcript.metrics.update(result.metrics)
        transcript.success = transcript.success if result.success is None else result.success
        transcript.answer = transcript.answer if result.answer is None else result.answer
        of_own, of_others = (str(call.data["result"]) for call in own), iter(result.results)
        return replace(result, results=[next(of_own if call.name in self.toolbox else of_others, "") for call in calls])

    async def take_turn(self, reply: Reply, policy: Policy) -> None:
        """Read a reply, carry it out, answer it, and let the memory edit the context."""
        if self.done:
            raise RuntimeError("This episode is over; check `done` before `step`.")
        syntax, turns, asked, text = self.format, self.transcript.turns, self.asked, valid_unicode(reply.text)
        if asked:
            reading = self._editor.read_note(text, asked)
        else:
            reading = syntax.read(syntax.mend(syntax.with_think_tags(text), is_whole=not reply.cut))
        reply = reply._replace(native=None) if asked else reply  # the note stays, and no call that an API sent with it
        written, invalid = list(reading.written_calls), reading.invalid_calls
        self.record(
            reply, kept=reading.kept, well_formed=bool(reading.calls), written_calls=written, invalid_actions=invalid
        )
        with self.blaming("the environment's step"):
            await self._act(reading, asked)
        needs_reasoning = turns[-1].memory_action == "think" or self.memory.needs_notes or self.memory.keeps_replies
        turns[-1] = syntax.as_history(turns[-1], policy, needs_reasoning)

    def end(self, reason: StopReason, failure: str | None = None) -> None:
        """Record why the episode ended. One that was broken off is no success, whatever it had earned by then."""
        transcript = self.transcript
        transcript.stop_reason, transcript.failure = reason, failure and hide(valid_unicode(failure))
        if reason in _BROKEN_OFF:
            transcript.success = False
        if self.is_started:
            self.environment.finish(transcript)
            if self.memory.tools() or self.memory.pops_by_notes:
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
            self._error = error
            cause = in_words(code, error) + (" (step_timeout)" if isinstance(error, TookTooLong) else "")
            if is_infrastructure(error) or not self.replies:
                self.end(StopReason.FAILED, cause)
            else:
                self.faults.note(OWN_CODE, Fault.of(f"{type(error).__name__} {raised_at(error)}", error))
                self.end(StopReason.CODE_ERROR, cause)

    async def settle(self) -> None:
        """Once the episode has ended, let the task's own outcome, if it has one, replace the environment's rewards."""
        transcript, outcome, score = self.transcript, self.parts.outcome, Score(0.0)
        if outcome is None or transcript.stop_reason in (None, StopReason.FAILED):
            return
        if transcript.stop_reason is not StopReason.CODE_ERROR:
            with self.blaming(outcome.name):
                score = await outcome(transcript, self.instance)
        if transcript.stop_reason is StopReason.FAILED:
            return
        for number in range(played := len(transcript.turns)):
            transcript.amend(number, reward=score.reward if number == played - 1 else 0.0)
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
            self._cache.clear()
            try:
                await self.parts.runner.timed(self.environment.close)
            finally:
                await self.toolbox.close()

    def step(self, reply: str | None) -> None:
        """Play one turn, and block. A malformed reply only uses it up. An environment's exception reaches you."""

        async def play() -> None:
            await self.take_turn(Reply(reply or ""), Script(()))
            error = self._error
            if self.done:
                await self.settle()
                await self.release()
            if error and not isinstance(error, ServerError):
                raise error

        run_blocking(play())

    def close(self) -> None:
        """Free what the episode holds. One that ends does so by itself."""
        if not self._is_released:
            run_blocking(self.release())

    @property
    def _capacity(self) -> int:
        return self.settings.max_context_tokens - self.settings.max_tokens

    def _prompt(self, opening: Opening, state: str) -> str:
        settings, syntax = self.settings, self.format
        instructions = wording_of(settings).reworded((settings.instructions or "").strip() or opening.instructions)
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

    async def _act(self, reading: Reading, asked: str | None) -> None:
        transcript, calls, played = self.transcript, reading.calls, len(self.transcript.turns)
        if asked or (calls and self.format.tools[calls[0].name].is_note):
            name, note = asked or calls[0].name, calls[0].text if calls else ""
            transcript.amend(-1, memory_action=name, note=note, actions=[name])
            result = StepResult(results=[""])
        else:
            result = await self.carry_out(calls, is_last_turn=played >= self.max_turns)
        result.feedback = joined("\n\n", reading.feedback, result.feedback)
        is_over = played >= self.max_turns or result.stop_reason is not None
        state = self.environment.state(played, is_over)
        unanswered = transcript.turns[-1]
        transcript.turns[-1] = self.format.observe(unanswered, result, state, is_over)

        edit, request = self._editor.edit()
        if request and not is_over and played + 1 < self.max_turns:
            state = state and replace(state, actions_allowed=0)  # the request takes the place of that for actions
            transcript.turns[-1] = self.format.observe(unanswered, result, state, is_over).with_paragraph(request.text)
            edit["asks"] = request.tag
        transcript.amend(-1, **edit)
        if is_over:
            self.end(result.stop_reason or StopReason.TURN_LIMIT)
        elif not self.asked:
            self._advise()

    def _advise(self) -> None:
        """End the latest observation with what to do next, and with the room that is left."""
        turns, is_last = self.transcript.turns, len(self.transcript.turns) + 1 == self.max_turns
        if self.settings.prompt == "full" and (advice := self.format.advice(turns[-1], is_last)):
            turns[-1] = turns[-1].with_paragraph(advice)
        if self.settings.show_room:
            turns[-1] = turns[-1].with_paragraph(self._room.line())


def _check_finite(figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise BadResult(f"the environment gave the {name} {value}, which is not finite")
