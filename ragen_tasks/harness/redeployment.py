"""Noticing that another model answers under the name whose replies a cache holds."""

from collections.abc import Awaitable, Callable

from ragen_tasks.episode import Reply
from ragen_tasks.errors import InputError

#: Rounding can change a long reply's end, so only so many characters are compared.
_COMPARED = 80
#: Another model shows in so many changed replies, which must be this share of those that were asked again.
_CHANGES, _SHARE = 3, 1 / 3
_AFTER_A_CHANGE = 6  # so many more are asked again at once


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
        f"{finding}, so it is another model. Give --use_cache another path. To score the cached replies all the same, "
        "set `check_server: false`."
    )
