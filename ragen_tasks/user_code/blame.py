"""Whose error it is: the model's, the infrastructure's, or a bug's."""

import errno
import re
import socket
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from ragen_tasks.errors import InputError, ServerError, raised_in_words
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.utils.secrets import hide

#: Client libraries share no base class, but they name these alike.
_OF_A_SERVICE = re.compile(r"Connect|Timeout$|\wTimeoutError|Transport|Network|RateLimit|Unavailable|OutOfMemory")
#: The errors of Python's database interface, which also cover a wrong query.
_OF_A_DATABASE = re.compile(r"(Operational|Interface)Error.*(connect|unable to open|is locked|gone away|disk )", re.I)
_OF_A_LIMIT = re.compile(r"Max(Turns|Steps|Iter)|GraphRecursion|UsageLimit|(Turn|Step|Call)Limit")
_OF_THE_MACHINE = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.ENETUNREACH, errno.EHOSTUNREACH)
_REFUSING_STATUSES = (401, 402, 403, 429)
_NETWORK_CODE = re.compile(r"[/\\](socket\.py|ssl\.py|http[/\\]client\.py|httpcore\w*[/\\]|urllib3[/\\])")

#: A streak of equal errors is a bug once it is this unlikely, at the rate of errors before it, and this long.
_UNLIKELY, _SHORTEST_STREAK = 1e-9, 16
#: At a run's end a streak this long is enough, if the code has never worked, or its words stay and it is this rare.
ENOUGH_EPISODES, _RARE = 3, 1e-3

_THREADS_HINT = " If it needs the main thread, put `THREAD_SAFE = False` into its file."


class BadResult(ValueError):
    """Users' code gave something that cannot be used. The message says it all."""


class Bug(InputError):
    """Users' code fails in the same way whatever the model writes."""


def is_infrastructure(error: BaseException, arguments: object = None) -> bool:
    """Whether a service or the machine failed. Any other error that follows a reply is the model's.

    Args:
        error: Of users' code.
        arguments: What the model gave it. An address that the model chose is no service of the task's.
    """
    if isinstance(error, ServerError | TookTooLong):
        return True
    return "://" not in str(arguments) and any(map(_is_of_a_service, _causes(error)))


def waits_for_a_service(error: BaseException, arguments: object = None) -> bool:
    """Whether a call ran out of time while it waited for the network."""
    stack = error.stack if isinstance(error, TookTooLong) else ()
    return "://" not in str(arguments) and any(_NETWORK_CODE.search(frame.filename) for frame in stack)


def is_a_limit_on_turns(error: BaseException | None) -> bool:
    """Whether an agent's framework has ended a loop that went on for too long."""
    return any(_OF_A_LIMIT.search(type(cause).__name__) for cause in _causes(error))


def in_words(code: str, error: BaseException) -> str:
    """One line on an error of `code`, such as "the agent"."""
    if isinstance(error, ServerError | BadResult):
        return str(error)
    return f"{code} {error}" if isinstance(error, TookTooLong) else f"{code} raised {raised_in_words(error)}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        for inner in getattr(error, "exceptions", ()):  # of a group
            yield from _causes(inner)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _is_of_a_service(error: BaseException) -> bool:
    if isinstance(error, TimeoutError):  # unless a signal handler raised it, to limit the model's own computation
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return not any(isinstance(value, FrameType) for frame in frames[-1:] for value in frame.f_locals.values())
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return bool(
        isinstance(error, socket.gaierror)
        or (isinstance(error, OSError) and error.errno in _OF_THE_MACHINE)
        or any(_OF_A_SERVICE.search(kind.__name__) for kind in type(error).__mro__)
        or _OF_A_DATABASE.match(f"{type(error).__name__}: {error}")
        or any(isinstance(status, int) and (status >= 500 or status in _REFUSING_STATUSES) for status in statuses)
    )


class Fault(NamedTuple):
    """One failure of users' code."""

    way: str  # equal for failures that are the same
    report: str
    is_exact: bool  # whether `way` holds all that the error said

    @classmethod
    def of(cls, way: str, error: BaseException | None = None, is_exact: bool = False) -> "Fault":
        """Long numbers do not tell failures apart: they are addresses, times and ids."""
        lines = traceback.format_exception(error) if error and error.__traceback__ else [str(error or way)]
        return cls(re.sub(r"0x\w+|\d{6,}", "", way), hide("".join(lines)).rstrip(), is_exact)


@dataclass
class Faults:
    """How each piece of users' code did in one episode. None stands for one that worked, or failed in several ways."""

    instance: str
    of_code: dict[str, Fault | None] = field(default_factory=dict)
    is_complete: bool = False

    def note(self, code: str, fault: Fault | None) -> None:
        """Take the result of one call."""
        earlier = self.of_code.setdefault(code, fault)
        if not (earlier and fault and earlier.way == fault.way):
            self.of_code[code] = None


@dataclass
class _History:
    episodes: int = 0
    worked: int = 0
    failed: int = 0  # before the streak
    fault: Fault | None = None
    streak: set[str] = field(default_factory=set)  # the latest instances, which all met that fault

    def add(self, instance: str, fault: Fault | None) -> None:
        self.episodes += 1
        if not (fault and self.fault and fault.way == self.fault.way):
            self.failed, self.fault, self.streak = self.failed + len(self.streak), fault, set()
        if fault:
            self.streak.add(instance)
        else:
            self.worked += 1

    def shows_a_bug(self, is_the_end: bool) -> bool:
        assert self.fault
        length, earlier = len(self.streak), self.failed + self.worked
        chance = ((self.failed + 1) / (earlier + 2)) ** length
        if is_the_end and not earlier:
            return self.episodes >= ENOUGH_EPISODES
        if is_the_end and self.fault.is_exact and length >= ENOUGH_EPISODES and chance < _RARE:
            return True
        return length >= _SHORTEST_STREAK and chance < _UNLIKELY


class BugWatch:
    """Follows a task's episodes in the order in which they began, since those that fail end first."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._open: deque[Faults] = deque()
        self._histories: dict[str, _History] = defaultdict(_History)

    def begin(self, faults: Faults) -> None:
        """Take an episode, which counts once it is complete."""
        self._open.append(faults)

    def check(self, is_the_end: bool = False) -> None:
        """Raise `Bug` if the episodes so far show one."""
        while self._open and self._open[0].is_complete:
            faults = self._open.popleft()
            for code, fault in faults.of_code.items():
                self._histories[code].add(faults.instance, fault)
        for code, history in self._histories.items():
            if history.fault and history.shows_a_bug(is_the_end):
                hint = _THREADS_HINT if "thread" in history.fault.report.rpartition("\n")[2] else ""
                raise Bug(
                    f"{history.fault.report}\n{self._task}: {code} failed in this way on {len(history.streak)} "
                    "instances in a row, whatever the model wrote, so a score would not be the model's. Mend it, or "
                    f"if the model is at fault, catch the error and return what the model should get.{hint}"
                )
