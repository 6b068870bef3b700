"""Between blocking code and coroutines."""

import asyncio
import ctypes
import inspect
import os
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]  # None says that there are no more

_LOOP_THREAD = "ragen-tasks-loop"
_jobs_of_caller: ContextVar[_Jobs] = ContextVar("jobs_of_caller")


class Worker:
    """A thread that runs calls one at a time. Users' code may never return, so the process does not wait for it."""

    def __init__(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._thread = Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        """Whether the thread has not ended. After that, another may have its id."""
        return self._thread.is_alive()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Run `call` after those that were submitted before."""
        future: Future[T] = Future()
        self._jobs.put((call, future))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        """The result of `call`."""
        return await asyncio.wrap_future(self.submit(call))

    def interrupt(self) -> None:
        """End the running call. A loop in Python ends at once, and a blocked call when it wakes."""
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))

    def stop(self) -> None:
        """Let the thread end after the calls that are submitted."""
        self._jobs.put(None)

    def _serve(self) -> None:
        with suppress(SystemExit):  # an interruption that came between two calls
            for call, future in iter(self._jobs.get, None):
                _settle(future, call, caught=BaseException)


class TookTooLong(Exception):
    """A call was given up on. Unlike a `TimeoutError`, the call cannot have raised it."""


class Caller:
    """Calls users' code, be it blocking or async. Blocking calls all run on one thread, which no other code uses."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    async def call(self, function: Callable[[], Any], timeout: float | None = None) -> Any:
        """What it returns, awaited if need be. Past `timeout` seconds it is interrupted, with `TookTooLong`."""
        task = asyncio.ensure_future(self._call(function))
        try:
            in_time, _ = await asyncio.wait([task], timeout=timeout)
        finally:
            task.cancel()
        if not in_time:
            await asyncio.sleep(0)  # lets the task give its thread up
            raise TookTooLong
        return task.result()

    def stop(self) -> None:
        """Let the thread end."""
        if self._worker:
            self._worker.stop()
        self._worker = None

    async def _call(self, function: Callable[[], Any]) -> Any:
        worker = self._worker = self._worker or Worker()
        try:
            result = await worker.run(function)
        except asyncio.CancelledError:  # the thread may be blocked for good, so later calls get another
            worker.interrupt()
            self.stop()
            raise
        return await result if inspect.isawaitable(result) else result


def _settle(future: Future[T], call: Callable[[], T], caught: type[BaseException]) -> None:
    if future.cancelled():
        return
    with suppress(InvalidStateError):  # it was cancelled during the call
        try:
            result = call()
        except caught as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                future.set_exception(error)
            else:  # these would end or stall the event loop that receives them
                future.set_exception(RuntimeError(f"it raised {error!r}"))
        else:
            future.set_result(result)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a shared event loop in the background, and wait for its result.

    Unlike `asyncio.run`, this works in a notebook, and leaves the calling thread free for `on_calling_thread`.
    """
    if current_thread().name == _LOOP_THREAD:
        coroutine.close()
        raise RuntimeError("A blocking call was made from a coroutine of the same run. Await its async form.")
    loop = _background_loop()
    jobs: _Jobs = SimpleQueue()
    started: Future[asyncio.Task[T]] = Future()

    def start() -> None:
        _jobs_of_caller.set(jobs)
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: jobs.put(None))
        started.set_result(task)

    loop.call_soon_threadsafe(start)
    future: Future[Any] = Future()
    try:
        for call, future in iter(jobs.get, None):
            _settle(future, call, caught=Exception)
    except BaseException:  # Ctrl-C. The coroutine still closes what it opened.
        loop.call_soon_threadsafe(started.result().cancel)
        future.cancel()
        while not started.result().done():
            if job := jobs.get():
                job[1].cancel()
        raise
    return started.result().result()


async def on_calling_thread(call: Callable[[], T]) -> T:
    """Run `call` on the thread that waits in `run_blocking`, which has the CUDA device and receives signals.

    Where the caller runs the event loop itself, that is this thread.
    """
    if (jobs := _jobs_of_caller.get(None)) is None:
        return call()
    future: Future[T] = Future()
    jobs.put((call, future))
    return await asyncio.wrap_future(future)


async def on_background_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the one event loop that lasts as long as the process, for a connection that does too."""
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
