"""Running users' code, which may raise, exit or never return."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

#: After so many calls in a row have hung, the rest of their batch is not tried.
MAX_HANGS_IN_A_ROW = 3


class Watchdog:
    """Runs calls one at a time on one thread, as lm-eval would, so they need not be safe for threads.

    A call that takes too long keeps that thread, and the next calls get a new one. Use it from one thread at a time.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._thread: Thread | None = None

    def run(self, calls: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        """A finished future for each call."""
        futures: list[Future[Any]] = [Future() for _ in calls]
        for job in zip(calls, futures, strict=True):
            self._jobs.put(job)
        hangs = 0
        for future in futures:
            if hangs == MAX_HANGS_IN_A_ROW:
                future.set_exception(self._too_late())
                continue
            thread = self._thread = self._thread or self._start()
            wait([future], self._seconds)
            try:
                future.set_exception(self._too_late())
            except InvalidStateError:  # it was in time
                hangs = 0
            else:
                hangs, self._thread = hangs + 1, None
                # A loop in Python would otherwise slow the process for good. A blocked thread ends when it wakes.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                )
        return futures

    def _too_late(self) -> TimeoutError:
        return TimeoutError(f"no answer in {self._seconds:g} s (ext.hang_seconds)")

    def _start(self) -> Thread:
        thread = Thread(target=self._serve, daemon=True)
        thread.start()
        return thread

    def _serve(self) -> None:
        with suppress(InvalidStateError):  # the call was given up on, and another thread has taken over
            while True:
                call, future = self._jobs.get()
                if future.done():
                    continue
                try:
                    result = call()
                except Exception as error:
                    future.set_exception(error)
                except BaseException as error:
                    future.set_exception(RuntimeError(f"it raised {error!r}"))
                else:
                    future.set_result(result)
