"""The one event loop of users' async code. Its coroutines may share clients, and one that blocks only delays others."""

import asyncio
import math
import os
import selectors
import threading
import time
from asyncio.selector_events import _SelectorSocketTransport  # type: ignore[attr-defined]
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ragen_tasks.user_code.lanes import GRACE_SECONDS, contained
from ragen_tasks.user_code.processes import note_abandoned_call
from ragen_tasks.utils.threads import Worker

T = TypeVar("T")

_LONGEST_STEP = 0.1  # seconds; past it, the loop's clock stands still
_UNCLAIMED_SECONDS = 30.0  # for so long may code block the loop that no call waits for, and so no time limit covers
_THREADS = 4096  # for `asyncio.to_thread`, so that no call queues behind those of other episodes

#: The task that awaits `SharedLoop.run`. All tasks that its coroutine starts inherit it.
_caller: ContextVar[asyncio.Task[Any] | None] = ContextVar("caller", default=None)


class _Clock(selectors.DefaultSelector):
    """Tells the time without that for which the loop was blocked, so no client's timeout is spent on others' code."""

    busy_since, _lost = math.inf, 0.0

    def select(self, timeout: float | None = None) -> Any:
        self._lost += max(time.monotonic() - self.busy_since - _LONGEST_STEP, 0)
        self.busy_since = math.inf
        try:
            return super().select(timeout)
        finally:
            self.busy_since = time.monotonic()

    def time(self) -> float:
        return min(time.monotonic(), self.busy_since + _LONGEST_STEP) - self._lost


class _Parked(BaseException):
    """A thread that this is raised in stops for good, before it can touch the loop that another has taken over."""

    def __init__(self) -> None:
        threading.Event().wait()


class _Transport(_SelectorSocketTransport):
    """Once collected, it counts as closed.

    A client that was dropped unclosed, such as OpenAI's, closes its transports after the collector has freed their
    descriptors. asyncio would then stop listening to whichever connection has that number by then.
    """

    def __del__(self) -> None:
        self._closing, self._conn_lost = True, 1
        super().__del__()


class SharedLoop(asyncio.SelectorEventLoop):
    """Code that blocks it past its time limit is interrupted. If that fails, another thread takes the loop over."""

    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)
        self._callers: WeakKeyDictionary[Any, asyncio.Task[Any] | None] = WeakKeyDictionary()  # of each task
        self._waiting: set[asyncio.Task[Any] | None] = set()
        self.set_default_executor(ThreadPoolExecutor(_THREADS))
        threading.Thread(target=self._guard, daemon=True).start()

    async def run(self, work: Awaitable[T]) -> T:
        """What `work` comes to. This is awaited on another loop, by a task of its own."""
        _caller.set(caller := asyncio.current_task())
        self._waiting.add(caller)
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(contained(work), self))
        except asyncio.CancelledError:
            note_abandoned_call()
            raise
        finally:
            self._waiting.discard(caller)

    def holds_up(self, caller: asyncio.Future[Any]) -> bool:
        """Whether a task is in `run`, while the loop is busy with other code than its own."""
        return caller in self._waiting and self._clock.busy_since < math.inf and self.holder() is not caller

    def time(self) -> float:
        return self._clock.time()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._callers[task] = _caller.get()
        return task

    def _make_socket_transport(self, *arguments: Any, **options: Any) -> _Transport:
        return _Transport(self, *arguments, **options)

    def holder(self) -> asyncio.Task[Any] | None:
        """The caller whose code is running on the loop, if there is one."""
        task = asyncio.current_task(self)
        return task and self._callers.get(task)

    def _serve(self) -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # the task that raised it passes it on
                self.run_forever()

    def _guard(self) -> None:
        while True:
            worker = Worker()
            worker.submit(self._serve)
            step, strikes = self._overdue_step(), 0
            while strikes < 2:
                time.sleep(GRACE_SECONDS)
                before, step = step, self._overdue_step()
                strikes = strikes + 1 if step and step == before else 0
                if strikes:
                    worker.interrupt(SystemExit if strikes == 1 else _Parked)
            # asyncio has no public way to leave a thread that sleeps in the middle of a task.
            self._thread_id = None
            with suppress(RuntimeError):  # no task is running, or this Python keeps it for each thread
                asyncio._leave_task(self, asyncio.current_task(self))  # type: ignore[arg-type]

    def _overdue_step(self) -> tuple[float, Any] | None:
        """What identifies the code that holds the loop, if nobody waits for it any more."""
        since, caller = self._clock.busy_since, self.holder()
        patience = 0 if caller and caller.cancelled() else _UNCLAIMED_SECONDS
        is_overdue = caller not in self._waiting and time.monotonic() - since > patience
        return (since, asyncio.current_task(self)) if is_overdue else None


shared_loop = cache(SharedLoop)
os.register_at_fork(after_in_child=shared_loop.cache_clear)
