"""Going on after a check fails, so that one start shows all that is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

from ragen_tasks.errors import InputError, ServerError


class Faults:
    """`with faults:` notes an error of the user's, and leaves only that block."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, InputError | ServerError):
            self.lines += [line for line in str(error).splitlines() if line not in self.lines]
        # Any other exception is a bug, unless it may follow from a fault that is already noted.
        return isinstance(error, Exception) and bool(self.lines)


@contextmanager
def all_faults() -> Iterator[Faults]:
    """At its end, raise one `InputError` with everything that was noted."""
    with (faults := Faults()):
        yield faults
    if faults.lines:
        raise InputError("\n".join(faults.lines))


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    """For code of verl's or the user's that fails only if the setting is wrong."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{setting}: {type(error).__name__}: {error}") from None
