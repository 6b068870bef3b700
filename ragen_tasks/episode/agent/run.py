"""One episode under the user's agent."""

import asyncio
import contextvars
import inspect
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Coroutine
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

from pydantic_core import to_jsonable_python

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.episode.agent.context import Conversations
from ragen_tasks.episode.agent.endpoint import serving
from ragen_tasks.episode.agent.protocol import MODEL, ApiError, ChatRequest, Completion
from ragen_tasks.episode.agent.session import Session, as_function
from ragen_tasks.episode.agent.tree import CallTree
from ragen_tasks.episode.episode import Episode
from ragen_tasks.episode.formats.tool_calls import MAX_PARALLEL_CALLS
from ragen_tasks.episode.policy import Policy
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import StopReason, ToolCall, Turn
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.user_code.blame import BadResult, Fault, is_a_limit_on_turns
from ragen_tasks.user_code.event_loop import shared_loop
from ragen_tasks.user_code.lanes import Lane
from ragen_tasks.user_code.processes import ending_if_frozen
from ragen_tasks.utils.seeds import short_hash
from ragen_tasks.utils.threads import as_error

T = TypeVar("T")

logger = logging.getLogger(__name__)


#: An agent that goes on after so many refusals in a row is stopped.
MAX_REFUSALS = 256


class _Ended(Exception):
    """The episode was ended for the agent, or the policy leaves it unfinished."""


class AgentRun:
    """Serves the agent's requests and tool calls within the task's limits, and records each request as a turn."""

    def __init__(self, episode: Episode, policy: Policy) -> None:
        self._episode, self._policy, self._tree = episode, policy, CallTree()
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._tools = [tool for tool in episode.format.tools.values() if not (tool.is_note or tool.is_final)]

        self._requests, self._tool_calls = 0, Counter[str]()
        self._written = defaultdict[str, list[int]](list)  # for each native call that is yet to be made, its turns
        self._conversations = Conversations(policy, episode.transcript.system)
        #: A turn of a game has several moves, and the agent may make a request for each.
        self._per_turn = max((tool.max_calls for tool in self._tools if tool.example is not None), default=1)
        self._one_at_a_time = asyncio.Lock()  # for the environment
        self._serving: set[asyncio.Task[Any]] = set()
        self._idle_since, self._is_closed = time.monotonic(), False
        #: The limit that the latest request met, if it met one.
        self._limit: StopReason | None = None
        self._refusals: list[ApiError] = []  # since the latest reply
        #: Gets the error that ends the episode, whatever the agent makes of it.
        self._broken: asyncio.Future[Exception] = self._loop.create_future()

    async def play(self) -> None:
        """Run the agent, and end the episode with what it returns."""
        episode = self._episode
        async with serving(self._complete, self._refused) as (base_url, key):
            session = Session(
                prompt=episode.transcript.prompt,
                base_url=base_url,
                api_key=key,
                model=MODEL,
                tools={tool.name: as_function(tool, self._call_from_the_agent) for tool in self._tools},
                tool_schemas=[tool.function_schema() for tool in self._tools],
            )
            result = asyncio.ensure_future(self._run_agent(session))
            try:
                with ending_if_frozen(episode.settings.code_timeout):
                    await self._wait_for(result)
            finally:
                self._is_closed, has_returned = True, result.done()
                for task in (result, *self._serving):
                    task.cancel()
                await asyncio.gather(result, return_exceptions=True)
        if not self._broken.done():
            with episode.blaming("the agent"):
                await self._conclude(result if has_returned else None)
        elif not isinstance(self._broken.result(), _Ended):
            raise self._broken.result()

    async def _run_agent(self, session: Session) -> Any:
        assert self._episode.agent
        lane = Lane()
        try:
            made = await lane.run(partial(self._episode.agent, session))
        finally:
            lane.stop()
        return await shared_loop().run(made) if inspect.isawaitable(made) else made

    async def _wait_for(self, result: asyncio.Future[Any]) -> None:
        """Only the agent's own time counts towards its limit, and not the policy's or that of other episodes' code."""
        limit = self._episode.settings.code_timeout
        while not (result.done() or self._broken.done()):
            before = time.monotonic()
            left = limit if self._serving else self._idle_since + limit - before
            if left <= 0 or len(self._refusals) >= MAX_REFUSALS:
                return
            tick = min(left, limit / 8, 1)
            await asyncio.wait([result, self._broken], timeout=tick, return_when=asyncio.FIRST_COMPLETED)
            if shared_loop().holds_up(result):
                self._stop_the_clock(before)
        self._is_closed = True
        if self._serving and not self._broken.done():  # calls that it did not wait for count, however long they take
            await asyncio.wait(self._serving)

    def _stop_the_clock(self, since: float) -> None:
        """The time since then does not count, and what the agent had used before still does."""
        self._idle_since = min(self._idle_since + time.monotonic() - since, time.monotonic())

    async def _conclude(self, result: asyncio.Future[Any] | None) -> None:
        """Whatever an agent does once it has met one of the task's limits, the limit is why its episode ended."""
        episode, transcript = self._episode, self._episode.transcript
        error: BaseException | None = None
        if result:
            error = as_error(asyncio.CancelledError()) if result.cancelled() else result.exception()
        if result and not error:
            await self._answer(result.result())
        elif is_a_limit_on_turns(error):
            self._limit = self._limit or StopReason.TURN_LIMIT
        elif not (transcript.stop_reason or self._limit):
            raise error or self._why_stuck()
        if not episode.replies and self._refusals and not self._limit:
            raise self._why_stuck()
        if not self._limit:
            silence = Fault.of("It sent no request. Give its client session.base_url and session.api_key.")
            episode.faults.note("the agent", None if episode.replies else silence)
        self._latest_turn()
        if transcript.failure is None:
            episode.end(transcript.stop_reason or self._limit or StopReason.FINISHED)

    def _why_stuck(self) -> Exception:
        if self._refusals:
            return BadResult(f"the agent's requests were refused: {self._refusals[-1]}")
        limit = self._episode.settings.code_timeout
        return ServerError(f"the agent made no call and did not return for {limit:g} s (step_timeout)")

    def _refused(self, error: ApiError) -> None:
        """A request that cannot be read counts as an invalid action. One past a limit shows in the stop reason."""
        self._refusals.append(error)
        if not (self._limit or self._is_closed or self._episode.done):
            self._episode.transcript.amend(-1, invalid_actions=self._latest_turn().invalid_actions + 1)

    async def _answer(self, answer: Any) -> None:
        final = next((tool for tool in self._episode.format.tools.values() if tool.is_final), None)
        if final and (text := _as_answer(answer, can_be_json=self._episode.parts.outcome is not None)):
            await self._carry_out(final.call(text), -1)

    async def _act(self, call: ToolCall) -> str:
        """The call belongs to the turn that wrote it, else to the latest that holds its arguments, else the latest."""
        turns, values = self._episode.transcript.turns, [str(value) for value in call.arguments.values()]
        asking = (at for at in reversed(range(len(turns))) if all(value in turns[at].reply for value in values))
        writers = self._written[short_hash([call.name, call.arguments])]
        with self._episode.blaming("the environment's step"):
            return await self._carry_out(call, writers.pop() if writers else next(asking, -1))
        raise _Ended

    async def _carry_out(self, call: ToolCall, number: int) -> str:
        episode, transcript = self._episode, self._episode.transcript
        self._latest_turn()
        number %= len(transcript.turns)
        earlier, when = transcript.turns[number].calls, {} if episode.replies else {"before_any_request": True}
        result = await episode.carry_out([call], number)
        played = max(episode.replies, self._tool_calls[episode.format.main_tool.name]) // self._per_turn
        state = episode.environment.state(min(played, episode.max_turns - 1), result.stop_reason is not None)
        answer = episode.format.escape(joined("\n\n", *result.results, result.feedback))
        answer = joined("\n\n", answer, episode.format.show(state))
        turn, data = transcript.turns[number], {"returned": answer, **when}
        made = [own.model_copy(update={"data": own.data | data}) for own in turn.calls[len(earlier) :]]
        transcript.amend(number, calls=earlier + made, observation=joined("\n\n", turn.observation, answer))
        transcript.stop_reason = result.stop_reason  # `end` follows once the agent has returned
        return answer

    async def _serve(self, work: Coroutine[Any, Any, T]) -> T:
        """Do some work for the agent. An error that is not the agent's own ends the episode."""
        task, started = asyncio.ensure_future(work), time.monotonic()
        self._serving.add(task)
        try:
            return await task
        except ApiError:  # a refused call does not renew the agent's time, and does not use it up
            self._stop_the_clock(started)
            raise
        except Exception as error:
            if not self._broken.done():
                self._broken.set_result(error)
            raise ApiError("The episode has ended with an error.", "episode_failed", 500) from None
        finally:
            self._serving.discard(task)

    async def _complete(self, request: ChatRequest) -> Completion:
        episode = self._episode
        if request.overruled:
            names = ", ".join(sorted(request.overruled))
            _tell_once(f"{episode.transcript.task}: the run's settings win over the agent's, so it ignores: {names}.")
        if self._is_closed or episode.done:
            raise ApiError("The episode is over.", "episode_over")
        if self._requests >= (allowed := episode.max_turns * self._per_turn):
            self._limit = StopReason.TURN_LIMIT
            raise ApiError(f"The task allows {allowed} requests (max_turns).", "max_turns_exceeded")
        self._requests += 1
        try:
            completion = await self._serve(self._reply_to(request))
        except ApiError:
            self._requests -= 1
            raise
        self._idle_since, self._refusals = time.monotonic(), []
        return completion

    async def _reply_to(self, request: ChatRequest) -> Completion:
        episode, conversation = self._episode, self._conversations.read(request)
        context, tools = self._conversations.context(request, conversation), request.schemas()
        try:
            prompt = self._policy.encode(context, tools)
        except InputError as error:  # of the chat template
            raise ApiError(str(error)) from None
        key = self._conversations.key(request, conversation)
        options = request.options if self._policy.takes_options else {}
        reply = await episode.ask(self._policy, prompt._replace(key=key, options=options))
        if reply is None:
            raise _Ended
        if reply.overflow:
            self._limit, settings = StopReason.CONTEXT_OVERFLOW, episode.settings
            raise ApiError(
                f"This model's maximum context length is {settings.max_context_tokens} tokens, of which a reply needs "
                f"{settings.max_tokens}. Reduce the length of the messages.",
                "context_length_exceeded",
            )

        if self._limit is StopReason.CONTEXT_OVERFLOW:  # the agent has recovered
            self._limit = None
        completion = Completion(request, reply, key)
        answer = self._conversations.answered(
            conversation, completion.message, reply.native, request.stored_as(completion)
        )
        call = self._tree.add(context, tools, answer)
        episode.record(
            reply, kept=completion.message["content"] or "", well_formed=completion.is_well_formed, agent_call=call
        )
        for function in (written["function"] for written in answer.get("tool_calls", ())):
            self._written[short_hash([function["name"], function["arguments"]])].append(episode.replies - 1)
        return completion

    async def _call_from_the_agent(self, tool: Tool, arguments: dict[str, Any]) -> str:
        """This runs on the agent's thread, and the call on the episode's event loop."""
        work = self._call_tool(tool, to_jsonable_python(arguments, fallback=str))
        return await asyncio.wrap_future(self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop))

    async def _call_tool(self, tool: Tool, arguments: dict[str, Any]) -> str:
        episode = self._episode
        if tool.schema is None and not tool.takes(arguments):
            return f"Error: {tool.name} takes one argument, {tool.parameter}."
        allowed = episode.max_turns * (MAX_PARALLEL_CALLS if tool.example is None else tool.max_calls)
        async with self._one_at_a_time:
            if self._is_closed or episode.done:
                return "The episode is over."
            if self._tool_calls[tool.name] >= allowed:
                return f"Error: the task allows {allowed} calls of {tool.name}."
            self._tool_calls[tool.name] += 1
            # Shielded, since an agent that gives up on a call must not leave the environment in the middle of it.
            answer = await asyncio.shield(self._serve(self._act(tool.typed_call(arguments))))
        self._idle_since = time.monotonic()
        return answer

    def _latest_turn(self) -> Turn:
        """Before any request, that is a turn with no reply."""
        turns = self._episode.transcript.turns
        if not turns:
            turns.append(Turn(reply="", kept="", well_formed=True, prompt_tokens=0, reply_tokens=0))
        return turns[-1]


def _as_answer(result: Any, can_be_json: bool) -> str:
    """A typed result stands for its field `answer`, or for its only one. Any other needs an outcome that reads JSON."""
    value = result if isinstance(result, str) else to_jsonable_python(result, fallback=lambda _: _refuse_result(result))
    while isinstance(value, dict) and ("answer" in value or len(value) == 1):
        value = value.get("answer", next(iter(value.values())))
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False) if can_be_json else _refuse_result(result)
    return "" if value is None else valid_unicode(str(value)).strip()


def _refuse_result(result: Any) -> NoReturn:
    raise BadResult(
        f"the agent returned a {type(result).__name__}, and must return its answer as text, or in a field `answer`"
    )


@cache
def _tell_once(message: str) -> None:
    logger.warning(message)
