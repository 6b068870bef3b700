"""Sending fewer requests at once to a server that cannot hold them all."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from ragen_tasks.remote.retries import Response, is_congested

_POLL_SECONDS = 0.02  # callers may be on different event loops, which share no semaphore
_ROUNDS_PER_RAISE = 8


class Throttle:
    """Halves the number of requests in flight when they overfill the server's cache, and raises it again slowly.

    llama.cpp fails all running requests then. If they were only repeated, they would fail together again.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._in_flight: set[object] = set()
        self._halvings = 0

    async def send(self, post: Callable[[], Awaitable[Response]]) -> Response:
        """Make a request as soon as there is room for it."""
        while len(self._in_flight) + 1 > self._limit:
            await asyncio.sleep(_POLL_SECONDS)
        ticket, halvings = object(), self._halvings
        self._in_flight.add(ticket)
        try:
            response = await post()
            if response.status < 300:
                self._limit += 1 / (_ROUNDS_PER_RAISE * self._limit)
            elif is_congested(response) and halvings == self._halvings:  # once for all that failed together
                self._limit, self._halvings = max(len(self._in_flight) // 2, 1), halvings + 1
            return response
        finally:
            self._in_flight.remove(ticket)
