"""Turning concurrent calls into batches."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from inspect import iscoroutinefunction
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Runs `work` one batch at a time, on whatever has arrived. An error goes to its whole batch.

    A plain function runs in a thread.
    """

    def __init__(
        self,
        work: Callable[[list[Item]], Sequence[Result] | Awaitable[Sequence[Result]]],
        max_size: int,
        patience: float = 0.0,
    ) -> None:
        """A batch starts once nothing new has come for `patience` seconds."""
        self._work: Callable[[list[Item]], Any] = (
            work if iscoroutinefunction(work) else lambda items: asyncio.to_thread(work, items)
        )
        self._max_size, self._patience = max_size, patience
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, item: Item) -> Result:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < self._max_size:
                seen = len(self._waiting)
                await asyncio.sleep(self._patience)
            batch, self._waiting = self._waiting[: self._max_size], self._waiting[self._max_size :]
            try:
                results = await self._work([item for item, _ in batch])
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
