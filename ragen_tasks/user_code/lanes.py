"""The threads on which users' code runs, so that it may block, exit or never return."""

import asyncio
import os
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from types import FrameType
from typing import TypeVar

from ragen_tasks.user_code.processes import Terminated, note_abandoned_call
from ragen_tasks.utils.threads import Worker, as_error

T = TypeVar("T")

GRACE_SECONDS = 1.0  # for cancelled code to close what it opened


class TookTooLong(Exception):
    """A call was given up on. Unlike a `TimeoutError`, the call cannot have raised it."""

    def __init__(self, seconds: float, stack: traceback.StackSummary | None = None) -> None:
        super().__init__(f"gave no answer in {seconds:g} s")
        self.stack = stack or traceback.StackSummary()  # where it was


class Lane:
    """One thread for all blocking calls of one object. It starts at the first, and a cancelled call is interrupted."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._after_interruption: Future[None] | None = None

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Run `call` after the earlier ones."""
        self._worker = self._worker or Worker()
        return self._worker.submit(call)

    async def run(self, call: Callable[[], T]) -> T:
        """The result of `call`."""
        try:
            return await asyncio.wrap_future(self.submit(call))
        except asyncio.CancelledError:
            self._give_up()
            raise

    async def is_free(self, patience: float | None) -> bool:
        """Whether the call that was interrupted, if there was one, ends within so many seconds."""
        if self._after_interruption and not self._after_interruption.done():
            await asyncio.wait([asyncio.wrap_future(self._after_interruption)], timeout=patience)
        return self._after_interruption is None or self._after_interruption.done()

    def stack(self) -> traceback.StackSummary | None:
        """Where its thread is."""
        return self._worker.stack() if self._worker else None

    async def close(self, last_call: Callable[[], None]) -> None:
        """End the thread after `last_call`. Behind a call that was given up on, that is not waited for."""
        try:
            if self._worker and await self.is_free(0):
                await self.run(last_call)
            elif self._worker:
                self.submit(last_call)
        finally:
            self.stop()

    def stop(self) -> None:
        """Let the thread end after the calls that it has."""
        if self._worker:
            self._worker.stop()

    def _give_up(self) -> None:
        assert self._worker
        note_abandoned_call()
        self._worker.interrupt()
        self._after_interruption = self.submit(lambda: None)


async def contained(work: Awaitable[T]) -> T:
    """Await users' code, whose `sys.exit` would end the event loop."""
    try:
        return await work
    except Terminated:
        raise
    except SystemExit as error:
        raise as_error(error) from error


#: Where the main thread is not ours, as in Ray's workers, this one stands in for it.
home_lane = cache(Lane)
os.register_at_fork(after_in_child=home_lane.cache_clear)

_this_thread = threading.local()


def at_home(call: Callable[[], T]) -> T:
    """Run `call` on the main thread, if this is it, or on its stand-in. What a file opens may serve only that."""
    if threading.current_thread() is threading.main_thread() or hasattr(_this_thread, "is_home"):
        return call()
    home_lane().submit(lambda: setattr(_this_thread, "is_home", True))
    return home_lane().submit(call).result()


class _Alarm(BaseException):
    """Users' `except Exception` does not catch it."""


def with_alarm(call: Callable[[], T], seconds: float | None) -> T:
    """Call on the main thread, where a signal ends a wait, and a computation that holds the interpreter too."""
    is_running = True

    def ring(number: int, frame: FrameType | None) -> None:
        if is_running:
            raise _Alarm(traceback.extract_stack(frame))

    usual = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds or 0, GRACE_SECONDS)
    try:
        try:
            return call()
        finally:
            is_running = False
    except _Alarm as alarm:
        note_abandoned_call()
        raise TookTooLong(seconds or 0, alarm.args[0]) from None
    except Terminated:
        raise
    except SystemExit as error:
        raise as_error(error) from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, usual)
