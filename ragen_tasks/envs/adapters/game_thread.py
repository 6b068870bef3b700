"""The thread of one synchronous game."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ragen_tasks.utils.threads import Worker

T = TypeVar("T")


class GameThread:
    """Starts at the first call. A call that is given up on is interrupted."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._is_busy = False

    async def run(self, call: Callable[[], T]) -> T:
        """The result of `call`."""
        self._worker = self._worker or Worker()
        try:
            return await self._worker.run(call)
        except asyncio.CancelledError:
            self._is_busy = True
            self._worker.interrupt()
            raise

    async def close(self, last_call: Callable[[], None] = lambda: None) -> None:
        """End the thread after `last_call`. Behind a call that was given up on, that is not waited for."""
        if self._worker is None:
            return
        try:
            if self._is_busy:
                self._worker.submit(last_call)
            else:
                await self.run(last_call)
        finally:
            self._worker.stop()


def try_once(call: Callable[[], T], timeout: float | None) -> Future[T]:
    """Run `call` on a thread, and wait for it. If it takes too long it is interrupted, and its future is cancelled."""
    worker = Worker()
    future = worker.submit(call)
    worker.stop()
    if not wait([future], timeout).done and future.cancel():
        worker.interrupt()
    return future
