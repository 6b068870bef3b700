"""What the clients of model servers, retrievers and judges share."""

import random
from typing import Any, NamedTuple

import httpx
from tenacity import RetryCallState, retry_if_exception_type

LONGEST_PAUSE = 30.0  # seconds, where the server names none

_jitter = random.Random()  # the global generator may be an environment's


class Response(NamedTuple):
    """What a server answered."""

    status: int
    text: str
    retry_after: str | None = None  # the header


class TransientError(Exception):
    """An attempt failed in a way that the next one may not.

    Args:
        cause: What happened.
        busy: The server is up and asks for patience.
        retry_after: The pause that it asked for, in seconds.
    """

    def __init__(self, cause: str, busy: bool = False, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.busy, self.retry_after = busy, retry_after


def may_use_proxy(url: httpx.URL) -> bool:
    """No proxy can reach this machine's loopback."""
    return not (url.host in ("localhost", "::1") or url.host.startswith("127."))


def retry_policy(attempts: int, first_pause: float, patience: float = LONGEST_PAUSE) -> dict[str, Any]:
    """tenacity's arguments for one request. A `TransientError` is retried, and the last one is raised as it is.

    Args:
        attempts: How often to try. A busy server uses none of them up.
        first_pause: In seconds. Each later pause is twice as long, unless the server names one.
        patience: How long a busy server is waited for in all, and the longest pause, in seconds.
    """
    failures = 0

    def error_of(state: RetryCallState) -> TransientError:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, TransientError)
        return error

    def pause(state: RetryCallState) -> float:
        asked = error_of(state).retry_after
        if asked is not None:
            return max(asked, 0.1)
        doubled = first_pause * 2 ** min(state.attempt_number - 1, 20)
        return min(min(doubled, LONGEST_PAUSE) * _jitter.uniform(1, 1.5), patience)

    def give_up(state: RetryCallState) -> bool:
        nonlocal failures
        if error_of(state).busy:
            return state.idle_for + state.upcoming_sleep > patience
        failures += 1
        return failures >= attempts or state.upcoming_sleep > patience

    return {"retry": retry_if_exception_type(TransientError), "wait": pause, "stop": give_up, "reraise": True}
