"""Between blocking code and coroutines."""

import asyncio
import ctypes
import os
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from threading import Thread, current_thread, main_thread
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_LOOP_THREAD = "ragen-tasks-loop"


class _Job(NamedTuple):
    call: Callable[[], Any]
    future: Future[Any]
    even_after_ctrl_c: bool = False


_Jobs = SimpleQueue[_Job | None]  # None says that there are no more

_caller: ContextVar[tuple[Thread, _Jobs]] = ContextVar("caller")  # which waits in `run_blocking`


class Worker:
    """A thread that runs calls one at a time. Users' code may never return, so the process does not wait for it."""

    def __init__(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._is_busy = False
        self._thread = Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Run `call` after those that were submitted before."""
        future: Future[T] = Future()
        self._jobs.put(_Job(call, future))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        """The result of `call`."""
        return await asyncio.wrap_future(self.submit(call))

    def interrupt(self, error: type[BaseException] = SystemExit) -> None:
        """End the running call. A loop in Python ends at once, and a blocked call when it wakes."""
        if self._is_busy:
            thread_id = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(error))

    def stack(self) -> traceback.StackSummary | None:
        """Where the running call is."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return frame and traceback.extract_stack(frame)

    def stop(self) -> None:
        """Let the thread end after the calls that are submitted."""
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            with suppress(SystemExit):  # an interruption that came as the call ended
                self._is_busy = True
                try:
                    _settle(job.future, job.call, caught=BaseException)
                finally:
                    self._is_busy = False


def as_error(error: BaseException) -> Exception:
    """An ordinary exception in place of one that would end or stall the event loop that receives it."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__)


def _settle(future: Future[T], call: Callable[[], T], caught: type[BaseException]) -> None:
    if future.cancelled():
        return
    with suppress(InvalidStateError):  # it was cancelled during the call
        try:
            result = call()
        except caught as error:
            future.set_exception(as_error(error))
        else:
            future.set_result(result)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a shared event loop in the background, and wait for its result.

    Unlike `asyncio.run`, this works in a notebook, and leaves the calling thread free for `on_calling_thread`.
    """
    if current_thread().name == _LOOP_THREAD:
        coroutine.close()
        raise RuntimeError("A blocking call was made from a coroutine of the same run. Await its async form.")
    loop, caller = _background_loop(), current_thread()
    jobs: _Jobs = SimpleQueue()
    started: Future[asyncio.Task[T]] = Future()

    def start() -> None:
        _caller.set((caller, jobs))
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: jobs.put(None))
        started.set_result(task)

    loop.call_soon_threadsafe(start)
    future: Future[Any] = Future()
    try:
        for call, future, _ in iter(jobs.get, None):
            _settle(future, call, caught=Exception)
    except BaseException:  # Ctrl-C. The coroutine still closes what it opened.
        loop.call_soon_threadsafe(started.result().cancel)
        future.cancel()
        while not started.result().done():
            if (job := jobs.get()) and job.even_after_ctrl_c:
                _settle(job.future, job.call, caught=Exception)
            elif job:
                job.future.cancel()
        raise
    return started.result().result()


async def on_calling_thread(call: Callable[[], T], even_after_ctrl_c: bool = False) -> T:
    """Run `call` on the thread that waits in `run_blocking`, which has the CUDA device and receives signals.

    Where the caller runs the event loop itself, that is this thread.
    """
    if (caller := _caller.get(None)) is None:
        return call()
    future: Future[T] = Future()
    caller[1].put(_Job(call, future, even_after_ctrl_c))
    return await asyncio.wrap_future(future)


def has_main_thread() -> bool:
    """Whether `on_calling_thread` leads to the main thread."""
    return _caller.get([current_thread()])[0] is main_thread()


async def on_background_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the one event loop that lasts as long as the process, for a connection that does too."""
    if asyncio.get_running_loop() is _background_loop():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _background_loop()))


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # the task that raised it passes it on
                loop.run_forever()

    Thread(target=run, name=_LOOP_THREAD, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_background_loop.cache_clear)  # a child has none of its parent's threads


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run them at once. If one raises, the others are cancelled and have ended before its error is passed on."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        if tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        return [task.result() for task in tasks if task.done()]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Slots:
    """Lets `count` coroutines in at a time, or all for None. Unlike a semaphore, it serves any event loop."""

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._semaphores: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def __aenter__(self) -> None:
        if self._count:
            await self._semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._count)).acquire()

    async def __aexit__(self, *error: object) -> None:
        if self._count:
            self._semaphores[asyncio.get_running_loop()].release()
