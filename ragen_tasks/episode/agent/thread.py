"""Running an agent where it can block, or hang, without holding up any other episode."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ragen_tasks.utils.threads import Worker


class AgentThread:
    """Calls `agent` on a thread of its own, and with an event loop of its own if it is async."""

    def __init__(self, agent: Callable[[], Any]) -> None:
        self._worker = Worker()
        self._cancel: Callable[[], Any] | None = None
        #: What it returns or raises.
        self.result = asyncio.wrap_future(self._worker.submit(partial(self._run, agent)))
        self._worker.stop()

    def stop(self) -> None:
        """Cancel it, if it is still running. Code that never awaits is interrupted."""
        if not self.result.cancel():
            self.result.exception()  # or asyncio would log it as never retrieved
            return
        if self._cancel:
            with suppress(RuntimeError):  # its loop has just closed
                self._cancel()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._interrupt)

    def _interrupt(self) -> None:
        if self._worker.is_alive:
            self._worker.interrupt()

    def _run(self, agent: Callable[[], Any]) -> Any:
        result = agent()
        return asyncio.run(self._await(result)) if inspect.isawaitable(result) else result

    async def _await(self, awaitable: Any) -> Any:
        task = asyncio.ensure_future(awaitable)
        self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        return await task


_GRACE_SECONDS = 1  # for a cancelled agent to close what it opened
