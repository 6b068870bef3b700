"""Finished calls, kept in the file of --use_cache so that a killed run goes on where it was, with the same model.

lm-eval's own entries are keyed by prompt alone, so all rollouts of an instance would get one reply.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ragen_tasks.episode import Reply, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.harness.backends import Backend, Call

FORMAT = "ragen-call-1"  # a stored format: the key below, and the fields of `Reply`

#: Rounding can change a long reply's end, so only so many characters are compared.
_COMPARED = 80
#: Another model shows in so many changed replies, which must be this share of those that were asked again.
_CHANGES, _SHARE = 3, 1 / 3
_AFTER_A_CHANGE = 6  # so many more are asked again at once


class PendingCall(NamedTuple):
    """A call, and whose it is."""

    place: int  # of its episode among the run's
    episode: Transcript
    number: int | None  # of its turn. That of an agent's call depends on timing, so it has none
    call: Call


class CallCache:
    """Without --use_cache, it keeps nothing."""

    def __init__(self, backend: Backend) -> None:
        self._db = backend.lm.cache_hook.dbdict  # requests of our own type bypass CachingLM
        strips = getattr(backend.lm, "think_end_token", None)
        self._model = None if self._db is None else [backend.identity(), backend.kwargs, strips]

    def _key(self, pending: PendingCall) -> str:
        """The prompt stands for the task's settings. So a run with more rollouts or instances reuses a smaller one."""
        _, episode, number, call = pending
        beside = [] if isinstance(call.prompt, str) else [*call.tools, *(call.options or {}).items()]
        parts = [self._model, episode.instance, episode.rollout, number, call.seed, call.prompt, *beside]
        return f"{FORMAT}:{hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()}"

    def get(self, pending: PendingCall) -> Reply | None:
        stored = None if self._db is None else self._db.get(self._key(pending))
        return None if stored is None else Reply(**json.loads(stored))

    def put(self, pending: PendingCall, reply: Reply) -> None:
        """A refusal is not kept: it cost nothing, and the server may be mended."""
        if self._db is not None and reply.failure is None and not reply.overflow:
            self._db[self._key(pending)] = json.dumps(reply._asdict())
            self._db.commit()  # waits until it is written


class SpotChecks:
    """Asks the first, second, fourth, eighth ... cached call again. A server that never repeats itself is let be."""

    def __init__(self) -> None:
        self._hits = self._asked = self._changed = self._due = 0
        self._can_tell = True

    async def check(self, cached: Reply, ask: Callable[[], Awaitable[Reply | None]]) -> None:
        """Raise `InputError` if the replies show another model. `ask` gives None if the server does not answer."""
        self._hits += 1
        if not (self._can_tell and (self._due or self._hits.bit_count() == 1)):
            return
        self._due = max(self._due - 1, 0)
        fresh = await ask()
        if fresh and fresh.model and cached.model and fresh.model != cached.model:
            raise _refusal(f"The server now answers as {fresh.model!r}, and the cache holds {cached.model!r}")
        self._asked += 1
        if fresh and _start(fresh) == _start(cached):
            return
        again = fresh and await ask()
        if not (fresh and again and _start(again) == _start(fresh)):
            self._can_tell = False
            return
        self._changed, self._due = self._changed + 1, _AFTER_A_CHANGE
        if self._can_tell and self._changed >= max(_CHANGES, _SHARE * self._asked):
            raise _refusal(f"The server now gives other replies to {self._changed} of {self._asked} cached calls")


def _start(reply: Reply) -> str:
    return reply.text[:_COMPARED]


def _refusal(finding: str) -> InputError:
    return InputError(
        f"{finding}, so it may be another model. Give --use_cache another path. If the model is the same, set "
        "`check_server: false`: in 16 bits, other hardware or another batch can change its samples."
    )
