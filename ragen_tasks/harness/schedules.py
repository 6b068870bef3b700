"""When the calls of concurrent episodes reach the model."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import closing
from functools import partial

from ragen_tasks.episode import Reply
from ragen_tasks.harness.backends import Backend, Call
from ragen_tasks.harness.backends.api import ApiBackend
from ragen_tasks.harness.backends.base import SAVE_EVERY, from_all_ranks
from ragen_tasks.harness.cache import CallCache, PendingCall, SpotChecks
from ragen_tasks.harness.watch import Watch
from ragen_tasks.utils.batcher import Batcher
from ragen_tasks.utils.threads import on_calling_thread


class Schedule(ABC):
    """Answers calls from the cache or the model, and keeps each new reply at once."""

    def __init__(self, backend: Backend, watch: Watch) -> None:
        self._cache, self._watch = CallCache(backend), watch

    @abstractmethod
    async def ask(self, pending: PendingCall) -> Reply:
        """The reply to one call."""

    def leave(self) -> None:  # noqa: B027 (optional)
        """Say that one of the callers will ask no more."""

    def finish(self) -> None:  # noqa: B027 (optional)
        """Wait for whatever else shares the model, once all episodes have ended."""

    def _keep(self, pending: PendingCall, reply: Reply) -> Reply:
        self._cache.put(pending, reply)
        self._watch.replied(reply)
        return reply


class OneByOne(Schedule):
    """For a server: each call leaves as soon as there is room, so no episode waits for another's reply."""

    def __init__(self, backend: ApiBackend, watch: Watch) -> None:
        super().__init__(backend, watch)
        self._backend = backend
        self._room = asyncio.Semaphore(backend.concurrency)
        self._error: Exception | None = None
        self._spot_checks, self._checking = SpotChecks(), asyncio.Lock()

    async def ask(self, pending: PendingCall) -> Reply:
        if (stored := self._cache.get(pending)) and (reply := self._backend.from_cache(stored)):
            self._watch.replied(reply, is_cached=True)
            if self._watch.checks_server:
                async with self._checking:
                    await self._spot_checks.check(reply, partial(self._ask_again, pending.call))
            return reply
        async with self._room:  # held until the reply is kept, so a kill loses none but the calls in flight
            if self._error:
                raise self._error
            try:
                return self._keep(pending, await self._backend.ask(pending.call))
            except Exception as error:  # it ends the run, so no further call is paid for
                self._error = error
                raise

    async def _ask_again(self, call: Call) -> Reply | None:
        async with self._room:
            return await self._backend.ask_once(call)


class InRounds(Schedule):
    """For a local model: one batch holds the next call of every open episode.

    A sample can depend on the others in its batch. So a round waits for all `callers`, and timing decides nothing.
    Agents make any number of calls at once, so no round can wait for them. With `callers` None, a round holds the
    calls that have arrived, or a single one where samples would depend on their batch.
    """

    def __init__(self, backend: Backend, watch: Watch, callers: int | None) -> None:
        super().__init__(backend, watch)
        self._backend = backend
        self._batcher: Batcher[PendingCall, Reply]
        if callers is None:
            self._batcher = Batcher(self._round, 1 if backend.samples_by_batch else SAVE_EVERY, patience=0.005)
        else:
            self._batcher = Batcher(self._round, max_size=callers, members=callers)

    async def ask(self, pending: PendingCall) -> Reply:
        return await self._batcher.submit(pending)

    def leave(self) -> None:
        self._batcher.leave()

    def finish(self) -> None:
        """Ranks may share weights, so one that is done joins the others' rounds with no calls."""
        while any(from_all_ranks(self._backend.lm, False)):
            list(self._backend.generate([]))

    async def _round(self, calls: list[PendingCall]) -> list[Reply]:
        return await on_calling_thread(partial(self._answer, calls))

    def _answer(self, calls: list[PendingCall]) -> list[Reply]:
        from_all_ranks(self._backend.lm, True)  # see `finish`
        in_order = sorted(range(len(calls)), key=lambda at: calls[at].place)
        replies = {at: reply for at in in_order if (reply := self._cache.get(calls[at]))}
        for reply in replies.values():
            self._watch.replied(reply, is_cached=True)
        new = [at for at in in_order if at not in replies]
        with closing(self._backend.generate([calls[at].call for at in new])) as arriving:
            for index, reply in arriving:
                replies[new[index]] = self._keep(calls[new[index]], reply)
        return [replies[at] for at in range(len(calls))]
