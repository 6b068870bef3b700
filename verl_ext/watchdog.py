"""Running users' reward functions, which may raise, exit or never return."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from ragen_tasks.utils.threads import Worker

#: After so many calls in a row have hung, the rest of their batch is not tried.
MAX_HANGS_IN_A_ROW = 3


def run_watched(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Future[Any]]:
    """A finished future for each call. They run one at a time, so they need not be safe for threads."""
    too_late: Future[Any] = Future()
    too_late.set_exception(TimeoutError(f"no answer in {seconds:g} s (ext.hang_seconds)"))
    worker, futures, hangs = Worker(), [], 0
    for call in calls:
        if hangs == MAX_HANGS_IN_A_ROW:
            futures.append(too_late)
        elif wait([future := worker.submit(call)], seconds).done:
            futures.append(future)
            hangs = 0
        else:
            worker.interrupt()
            worker.stop()
            futures.append(too_late)
            worker, hangs = Worker(), hangs + 1
    worker.stop()
    return futures
