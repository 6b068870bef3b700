"""The one policy for a server that fails, shared by the clients of model servers, retrievers and judges."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.utils.secrets import hide, public_url, secrets_in

T = TypeVar("T")

logger = logging.getLogger(__name__)

PATIENCE = 300.0  # seconds for which a busy server or an outage is waited out
LONGEST_PAUSE = 15.0  # seconds, where the server names none
_SHORTEST_WAIT = 0.05

_WRONG_SETUP = (401, 402, 403, 404, 405)
_BUSY = (429, 529)
_OUTAGE = (502, 503, 504)
_MAY_PASS = (408, 409)
# Not "exceeded your current quota", with which Gemini also announces a rate limit of one minute.
_NO_ACCOUNT = re.compile(
    r"insufficient[ _](quota|balance|credits?|funds)|credit balance|billing_(hard_limit|not_active)|API usage limits"
    r"|API[ _]key[ _](not valid|invalid|expired)",
    re.IGNORECASE,
)
# llama.cpp answers all running requests so, with a 500, when the cache that they share is full.
_CONGESTED = re.compile(r"context size has been exceeded|failed to find (free space|a memory slot)", re.IGNORECASE)

_jitter = random.Random()  # the global generator may be an environment's


class Response(NamedTuple):
    """What a server answered."""

    status: int
    text: str
    retry_after: str | None = None  # the header
    sent: str = ""  # the text of the request

    def says(self, pattern: re.Pattern[str]) -> bool:
        """Whether it has these words of its own, and not as a quotation of the request."""
        return any(found[0] not in self.sent for found in pattern.finditer(self.text))


class Trouble(Enum):
    """Why an attempt failed, which decides how long it is repeated."""

    ERROR = auto()  # it uses up an attempt
    BUSY = auto()  # the server is up and asks for patience
    OUTAGE = auto()  # the server is not there, as during a restart


class TransientError(Exception):
    """An attempt failed in a way that the next one may not.

    Args:
        cause: What happened, without secrets.
        trouble: Its kind.
        retry_after: The pause that the server asked for, in seconds.
    """

    def __init__(self, cause: str, trouble: Trouble = Trouble.ERROR, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.trouble, self.retry_after = trouble, retry_after


class SetupError(ServerError, InputError):
    """The server refuses the key, the account, the address or the model. Every request would fail, so the run stops."""


def is_congested(response: Response) -> bool:
    """Whether the requests in flight have overfilled a cache that they share."""
    return response.status >= 500 and response.says(_CONGESTED)


def may_use_proxy(url: str) -> bool:
    """No proxy can reach this machine's loopback."""
    host = urlsplit(str(url)).hostname or ""
    return not (host in ("localhost", "::1") or host.startswith("127."))


class Server:
    """What one run knows of a server. All its requests share this, so they also share the wait for an outage.

    Args:
        url: Its address.
        keys: What else must never be shown, such as the values of headers.
    """

    def __init__(self, url: str, keys: Iterable[str] = ()) -> None:
        self.public_url = public_url(url)
        self._secrets = secrets_in(url, keys)
        self._has_answered = False
        self._waiting_since: float | None = None  # None while its latest word was an answer
        self._last_notice = -float("inf")

    def shown(self, text: str) -> str:
        """The start of a message, on one line and without secrets."""
        return " ".join(hide(text, self._secrets).split())[:300]

    def cause(self, response: Response) -> str:
        """An error response in words."""
        return self.shown(f"HTTP {response.status}: {response.text}")

    def has_answered(self) -> None:
        """Take note that it is up."""
        self._has_answered, self._waiting_since = True, None

    def check(self, response: Response) -> Response:
        """Pass on a success, or a refusal of this one request. Else raise `SetupError` or `TransientError`."""
        status = response.status
        if status >= 400 and (status in _WRONG_SETUP or response.says(_NO_ACCOUNT)):
            raise SetupError(self.cause(response))
        if status in _BUSY or is_congested(response):
            trouble = Trouble.BUSY
        elif status in _OUTAGE:
            trouble = Trouble.OUTAGE
        elif status >= 500 or status in _MAY_PASS:
            trouble = Trouble.ERROR
        else:
            self.has_answered()
            return response
        raise TransientError(self.cause(response), trouble, _seconds(response.retry_after))

    async def patiently(
        self, attempt: Callable[[], Awaitable[T]], attempts: int, first_pause: float, busy_patience: float | None = None
    ) -> T:
        """Repeat an attempt that raises `TransientError`. The last one is raised as it is.

        A busy server uses up no attempt. Nor does an outage, once the server has answered: before that, the address is
        more likely wrong.

        Args:
            attempt: Makes the request.
            attempts: How often to try.
            first_pause: In seconds. Each later pause is twice as long, unless the server names one.
            busy_patience: How long a busy server is waited for, if not `PATIENCE` seconds.
        """
        usual, paused = first_pause, 0.0
        while True:
            try:
                return await attempt()
            except TransientError as error:
                pause = min(usual, LONGEST_PAUSE) * _jitter.uniform(1, 1.5)
                pause = pause if error.retry_after is None else error.retry_after
                if error.trouble is Trouble.BUSY or (error.trouble is Trouble.OUTAGE and self._has_answered):
                    pause = max(pause, _SHORTEST_WAIT)
                    patience = busy_patience if busy_patience and error.trouble is Trouble.BUSY else PATIENCE
                    goes_on = self._waits(error, paused, pause, patience)
                else:
                    attempts -= 1
                    goes_on = attempts > 0 and pause <= PATIENCE
                if not goes_on:
                    raise
            await asyncio.sleep(pause)
            usual, paused = 2 * usual, paused + pause

    def _waits(self, error: TransientError, paused: float, pause: float, patience: float) -> bool:
        """Whether patience lasts, both for this request and since the server's last answer to any."""
        now = time.monotonic()
        since = self._waiting_since = self._waiting_since or now
        waited = max(now - since, paused)
        if waited + pause > patience:
            return False
        if waited + pause > 5 and now - self._last_notice > 60:
            self._last_notice = now
            logger.warning("Waiting up to %.0f s more for %s: %s", patience - waited, self.public_url, error)
        return True


def _seconds(retry_after: str | None) -> float | None:
    """The header holds seconds or a date."""
    if retry_after and retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after or "").timestamp() - time.time(), 0)
    return None
