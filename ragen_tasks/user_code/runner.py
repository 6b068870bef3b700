"""The one runner of users' code: whose turn it is, for how long, and what is tried again."""

import asyncio
import inspect
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ragen_tasks.errors import ServerError
from ragen_tasks.remote.retries import Server, TransientError, Trouble
from ragen_tasks.user_code.blame import in_words, is_infrastructure, waits_for_a_service
from ragen_tasks.user_code.event_loop import shared_loop
from ragen_tasks.user_code.lanes import GRACE_SECONDS, Lane, TookTooLong, contained, home_lane, with_alarm
from ragen_tasks.user_code.processes import ending_if_frozen
from ragen_tasks.utils.secrets import hide
from ragen_tasks.utils.threads import Slots, as_error, has_main_thread, on_calling_thread

T = TypeVar("T")

ATTEMPTS = 3
FIRST_PAUSE = 1.0  # seconds; each later one is twice as long

_TICK = 1.0
_SILENT_CALLS = 3  # after so many time-outs in a row, no call waits for another's

_home_turns = Slots(1)


class _Ended(NamedTuple):
    started: float
    ended: float
    was_answered: bool


class Runner:
    """Runs one piece of users' code, such as a tool, for all episodes of a task.

    A call's clock starts when it gets its turn. The code may have a queue that we cannot see, as a server that serves
    one call at a time has. So the clock starts again whenever an earlier call is answered. And until a later call has
    been answered, which shows that there is no queue, it waits for all earlier ones. It also stands still while a
    call runs that came just after it, and is answered.

    Args:
        name: For messages, such as "the tool add".
        timeout: For each call, in seconds.
        at_once: How many calls may overlap. By default, all.
        at_home: Run blocking calls as a script would: one at a time, on the thread that imported their file.
    """

    def __init__(self, name: str, timeout: float | None, at_once: int | None = None, at_home: bool = False) -> None:
        self._name, self._timeout, self._turns, self._at_home = name, timeout, Slots(at_once), at_home
        self._service = Server(name)
        self._running: dict[object, float] = {}  # when each started, the earliest first
        self._ended: deque[_Ended] = deque(maxlen=4096)
        self._latest_answered, self._time_outs_in_a_row = -math.inf, 0
        self._successes = 0

    async def call(self, function: Callable[[], Any], lane: Lane | None = None, timeout: float | None = None) -> Any:
        """What a blocking or async function returns. Past the time limit it is interrupted, with `TookTooLong`.

        Args:
            function: Takes no arguments.
            lane: The thread of the object that it belongs to, if there is one.
            timeout: In place of the usual limit.
        """
        with ending_if_frozen(limit := timeout or self._timeout):
            is_async = inspect.iscoroutinefunction(function)
            made = function() if is_async else await self._blocking(function, lane, limit)
            return await self._timed(partial(shared_loop().run, made), limit) if inspect.isawaitable(made) else made

    async def timed(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await work that does not block, in its turn and within the time limit."""
        return await self._timed(work, self._timeout)

    async def patiently(self, attempt: Callable[[], Awaitable[T]], arguments: object = None) -> T:
        """Wait out a service that the code cannot reach, as for a model's server, and then raise `ServerError`.

        Args:
            attempt: Makes the call.
            arguments: What the model chose of it.
        """
        successes: list[int] = []  # of all calls, at each failure of this one

        async def once() -> T:
            try:
                result = await attempt()
            except ServerError:
                raise
            except Exception as error:
                is_silence = isinstance(error, TookTooLong)
                if not (waits_for_a_service if is_silence else is_infrastructure)(error, arguments):
                    raise
                successes.append(self._successes)
                is_outage = successes[-2:][0] == self._successes and not is_silence
                cause = hide(in_words(self._name, error))
                raise TransientError(cause, Trouble.OUTAGE if is_outage else Trouble.ERROR) from error
            self._successes += 1
            self._service.has_answered()
            return result

        try:
            return await self._service.patiently(once, ATTEMPTS, FIRST_PAUSE)
        except TransientError as error:
            raise ServerError(str(error)) from error

    async def _blocking(self, function: Callable[[], T], lane: Lane | None, limit: float | None) -> T:
        if self._at_home:
            return await self._call_at_home(function, limit)
        own = lane or Lane()
        try:
            if not await own.is_free(limit):
                raise TookTooLong(limit or 0)
            return await self._timed(partial(own.run, function), limit, own)
        finally:
            if lane is None:
                own.stop()

    async def _call_at_home(self, function: Callable[[], T], limit: float | None) -> T:
        def on_the_main_thread() -> T:
            with ending_if_frozen(limit, holds_the_main_thread=True):
                return with_alarm(function, limit)

        async with _home_turns:
            if has_main_thread():
                return await on_calling_thread(on_the_main_thread, even_after_ctrl_c=True)
            if not await home_lane().is_free(limit):
                home_lane.cache_clear()
            return await self._timed(partial(home_lane().run, function), limit, home_lane())

    async def _timed(self, work: Callable[[], Awaitable[T]], limit: float | None, lane: Lane | None = None) -> T:
        async with self._turns:
            task = asyncio.ensure_future(contained(work()))
            started = self._running[task] = time.monotonic()
            try:
                await self._wait(task, started, limit)
                self._record(started, task.done())
                if not task.done():
                    raise TookTooLong(limit or 0, lane.stack() if lane else None)
            except asyncio.CancelledError:  # the run is given up, and interrupted code may not be fit to close
                await asyncio.wait([task], timeout=GRACE_SECONDS)
                raise
            finally:
                del self._running[task]
                if task.cancel():
                    await asyncio.sleep(0)  # lets it interrupt its thread
        try:
            return task.result()
        except asyncio.CancelledError as error:  # the code's own
            raise as_error(error) from error

    async def _wait(self, task: asyncio.Future[Any], started: float, limit: float | None) -> None:
        """Not `wait_for`, whose error looks like a time-out that the code raised itself."""
        left, tick = limit or math.inf, min((limit or _TICK) / 8, _TICK)
        stalled = blocking = 0.0
        while left > 0:
            before = time.monotonic()
            await asyncio.wait([task], timeout=limit and min(left, tick))
            if task.done() or limit is None:
                return
            now = time.monotonic()
            # Other code may have held the event loop, or the interpreter.
            stalled += now - before if shared_loop().holds_up(task) else max(now - before - 2 * tick, 0)
            blocking += now - before if shared_loop().holder() is task else 0  # then it stands in no queue
            left = limit - max(blocking, self._time_used(started, now, limit) - stalled)

    def _time_used(self, started: float, now: float, limit: float) -> float:
        """By the call that started then, since it got its turn."""
        may_be_queued = self._latest_answered < started and self._time_outs_in_a_row < _SILENT_CALLS
        if may_be_queued and next(iter(self._running.values())) < started:
            return 0.0
        earlier = (call for call in self._ended if call.started < started and (call.was_answered or may_be_queued))
        used, free_from = 0.0, max([started, *(call.ended for call in earlier)])
        for call in sorted(self._ended):  # a queue may be unfair, and serve those first that came a little later
            if call.was_answered and started < call.started < started + limit:
                used, free_from = used + max(call.started - free_from, 0), max(free_from, call.ended)
        return used + now - free_from

    def _record(self, started: float, was_answered: bool) -> None:
        self._ended.append(_Ended(started, time.monotonic(), was_answered))
        self._time_outs_in_a_row = 0 if was_answered else self._time_outs_in_a_row + 1
        if was_answered:
            self._latest_answered = max(self._latest_answered, started)
