"""Noticing that a worker which plays episodes is gone. verl would wait for its episodes for ever."""

import time
from collections.abc import Sequence

import ray

from verl_ext.trainer import compat

#: A worker is busy for a while when it opens its tasks, which for a large corpus or catalogue takes minutes.
MIN_PATIENCE_SECONDS = 1800.0

_PING_SECONDS = 2.0


class Heartbeat:
    """Pings `workers`, which may stay silent for `hang_seconds`, or `MIN_PATIENCE_SECONDS` if that is longer."""

    def __init__(self, workers: Sequence[ray.actor.ActorHandle], hang_seconds: float) -> None:
        self._workers, self._patience = workers, max(hang_seconds, MIN_PATIENCE_SECONDS)
        self._pings: list[ray.ObjectRef] = []
        self._sent = -_PING_SECONDS

    def check(self) -> None:
        """Raise if a worker has died or frozen. It never waits."""
        waited = time.monotonic() - self._sent
        if waited < _PING_SECONDS:
            return
        try:
            ray.get(self._pings, timeout=0)
        except ray.exceptions.GetTimeoutError:
            if waited > self._patience:
                raise RuntimeError(
                    f"A worker that plays episodes has not answered for {waited:.0f} s. An environment is probably "
                    "stuck in compiled code, where ext.hang_seconds cannot stop it."
                ) from None
        except ray.exceptions.RayActorError as error:
            raise RuntimeError(
                "A worker that plays episodes died: an environment crashed its process, or memory ran out. "
                "Start the same command again to go on from the last checkpoint."
            ) from error
        else:
            self._pings, self._sent = [compat.ping(worker) for worker in self._workers], time.monotonic()
