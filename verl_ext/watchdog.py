"""Running users' reward functions, which may raise, exit or never return."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ragen_tasks.user_code.lanes import Lane, TookTooLong

#: After so many calls in a row have hung, the rest of their batch is not tried.
MAX_HANGS_IN_A_ROW = 3


def run_watched(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Future[Any]]:
    """A finished future for each call. They run one at a time, so they need not be safe for threads."""
    lane, hangs, futures = Lane(), 0, [Future[Any]() for _ in calls]
    for call, future in zip(calls, futures, strict=True):
        try:
            if hangs >= MAX_HANGS_IN_A_ROW:
                raise TookTooLong(seconds)
            future.set_result(lane.wait_for(call, seconds))
        except TookTooLong:
            future.set_exception(TimeoutError(f"no answer in {seconds:g} s (ext.hang_seconds)"))
            lane.stop()
            lane, hangs = Lane(), hangs + 1
            continue
        except Exception as error:
            future.set_exception(error)
        hangs = 0
    lane.stop()
    return futures
