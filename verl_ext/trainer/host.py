"""A task's episodes, driven from a worker's event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from ragen_tasks.episode import Episode, Instance, StopReason, Task
from ragen_tasks.utils.batcher import Batcher
from verl_ext.watchdog import Watchdog

logger = logging.getLogger(__name__)


class TaskHost:
    """Keeps a task's code off the event loop. An environment that raises or hangs costs only its own episode."""

    def __init__(self, task: Task, hang_seconds: float) -> None:
        self._task = task
        self._places = asyncio.Semaphore(task.max_open_episodes) if task.max_open_episodes else nullcontext()
        self._singly = Batcher(Watchdog(hang_seconds).run, max_size=1024)
        self._together = Batcher(self._step_together, max_size=1024)

    @asynccontextmanager
    async def playing(self, instance: Instance, rollout: int) -> AsyncIterator[Episode]:
        """A new episode, once the task has room for it. It is closed if it is left unfinished."""
        async with self._places:
            episode = await self._call(partial(self._task.start, instance, rollout))
            try:
                yield episode
            finally:
                if not episode.done:
                    try:
                        await self._call(episode.close)
                    except Exception:  # the error that ended the episode is the one to count
                        logger.exception("An abandoned episode of %s did not close", episode.transcript.task)

    async def step(self, episode: Episode, reply: str) -> None:
        if self._task.steps_together:
            await self._together.submit((episode, reply))
        else:
            await self._call(partial(self._task.step, [episode], [reply]))

    async def stop(self, episode: Episode, reason: StopReason) -> None:
        await self._call(partial(episode.stop, reason))

    async def _call(self, call: Callable[[], Any]) -> Any:
        if self._task.steps_together:
            return call()
        return (await self._singly.submit(call)).result()

    def _step_together(self, turns: list[tuple[Episode, str]]) -> list[None]:
        self._task.step([episode for episode, _ in turns], [reply for _, reply in turns])
        return [None] * len(turns)
