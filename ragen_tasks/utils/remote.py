"""What the clients of retrievers and judges share."""

from typing import Any

import httpx
from tenacity import retry_if_exception_type, stop_after_attempt, wait_exponential


def may_use_proxy(url: httpx.URL) -> bool:
    """No proxy can reach this machine's loopback."""
    return not (url.host in ("localhost", "::1") or url.host.startswith("127."))


def retry_policy(fault: type[Exception], attempts: int, first_pause: float) -> dict[str, Any]:
    """tenacity's arguments for pauses that double. The last fault is raised as it is."""
    return {
        "retry": retry_if_exception_type(fault),
        "stop": stop_after_attempt(attempts),
        "wait": wait_exponential(multiplier=first_pause),
        "reraise": True,
    }
