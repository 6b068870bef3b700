"""Ending the program properly, whatever users' code has started or is stuck in."""

import atexit
import concurrent.futures.thread
import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from uuid import uuid4

import psutil

#: So many seconds past its limit, a call that cannot be interrupted ends the program.
FROZEN_SECONDS = 30.0

_MARK = "RAGEN_RUN"  # a process that a run starts inherits it, even if it loses its parent
_marks: set[str] = set()


class Terminated(SystemExit):
    """The program was sent SIGTERM."""


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """Within this, SIGTERM closes what is open, as Ctrl-C does."""

    def terminate(number: int, frame: object) -> None:
        raise Terminated(128 + number)

    def suspend(number: int, frame: object) -> None:
        with _watchdog().paused():
            os.kill(os.getpid(), signal.SIGSTOP)

    is_main = threading.current_thread() is threading.main_thread()
    handlers = {signal.SIGTERM: terminate, signal.SIGTSTP: suspend}
    taken = [number for number in handlers if is_main and signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, handlers[number])
    os.environ[_MARK] = uuid4().hex
    _marks.add(os.environ[_MARK])
    try:
        yield
    except BaseException:
        note_abandoned_call()
        raise
    finally:
        os.environ.pop(_MARK, None)
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@cache
def note_abandoned_call() -> None:
    """Code that was given up on cannot end its threads and processes, so the program's exit must."""
    atexit.register(_end_marked_processes)
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(_forget_daemon_threads)  # type: ignore[attr-defined]


def _forget_daemon_threads() -> None:
    """The exit waits for the threads of every executor, and has no public way around that."""
    queues = concurrent.futures.thread._threads_queues
    for thread in [thread for thread in list(queues) if thread.daemon]:
        del queues[thread]  # type: ignore[attr-defined]


def _end_marked_processes() -> None:
    left = [found for found in psutil.process_iter(["environ"]) if (found.info["environ"] or {}).get(_MARK) in _marks]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in left:
            with suppress(psutil.Error):
                end(process)
        _, left = psutil.wait_procs(left, timeout=1)


class _Watchdog:
    """faulthandler's timer needs no interpreter lock. A thread that does need it winds the timer back each second."""

    def __init__(self) -> None:
        self.limits: dict[object, tuple[float, float]] = {}  # of each call: its seconds, and when it holds us for good
        self._wound_to = 0.0
        self._lock = threading.RLock()
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, call: object, seconds: float, deadline: float) -> None:
        with self._lock:
            self.limits[call] = seconds, deadline
            if seconds > self._wound_to:
                self._wind()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For Ctrl-Z."""
        with self._lock:
            faulthandler.cancel_dump_traceback_later()
            yield
            self.limits = {call: (seconds, math.inf) for call, (seconds, _) in self.limits.items()}

    def _run(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                self._wind()

    def _wind(self) -> None:
        limits, was_wound = list(self.limits.values()), self._wound_to
        self._wound_to = max((seconds for seconds, _ in limits), default=0.0)
        if limits:
            left = min(self._wound_to, *(deadline - time.monotonic() for _, deadline in limits))
            faulthandler.dump_traceback_later(max(left + FROZEN_SECONDS, 0.01), file=2, exit=True)
        elif was_wound:
            faulthandler.cancel_dump_traceback_later()


_watchdog = cache(_Watchdog)
os.register_at_fork(after_in_child=_watchdog.cache_clear)


@contextmanager
def ending_if_frozen(seconds: float | None, holds_the_main_thread: bool = False) -> Iterator[None]:
    """If a call keeps the whole program from running for far longer than its limit, exit with every traceback."""
    if seconds:
        _watchdog().add(call := object(), seconds, time.monotonic() + seconds if holds_the_main_thread else math.inf)
    try:
        yield
    finally:
        if seconds:
            _watchdog().limits.pop(call, None)
