"""Turning concurrent calls into batches."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from inspect import iscoroutinefunction
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Runs `work` one batch at a time, on whatever has arrived. An error goes to its whole batch.

    Args:
        work: Gives a result for each item. A plain function runs in a thread.
        max_size: The most items in a batch.
        patience: A batch starts once nothing new has come for this many seconds.
        members: With this many callers, a batch starts only when each has submitted or has called `leave`. What a
            batch holds then does not depend on timing.
    """

    def __init__(
        self,
        work: Callable[[list[Item]], Sequence[Result] | Awaitable[Sequence[Result]]],
        max_size: int,
        patience: float = 0.0,
        members: int = 0,
    ) -> None:
        self._work: Callable[[list[Item]], Any] = (
            work if iscoroutinefunction(work) else lambda items: asyncio.to_thread(work, items)
        )
        self._max_size, self._patience, self._members = max_size, patience, members
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, item: Item) -> Result:
        """The result for `item`, once its batch has run."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        self._start()
        return await future

    def leave(self) -> None:
        """Say that one of the members will submit no more."""
        self._members -= 1
        self._start()

    def _is_due(self) -> bool:
        return len(self._waiting) >= max(self._members, 1)

    def _start(self) -> None:
        if self._is_due() and (self._worker is None or self._worker.done()):
            self._worker = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        while self._is_due():
            seen = 0
            while seen < len(self._waiting) < self._max_size:
                seen = len(self._waiting)
                await asyncio.sleep(self._patience)
            batch, self._waiting = self._waiting[: self._max_size], self._waiting[self._max_size :]
            if wanted := [(item, future) for item, future in batch if not future.cancelled()]:
                await self._run(wanted)

    async def _run(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._work([item for item, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
