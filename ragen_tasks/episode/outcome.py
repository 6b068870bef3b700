"""An episode's score from the user's function, in place of the environment's rewards."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from numbers import Real
from typing import Any

from ragen_tasks.episode.instances import users_copy
from ragen_tasks.episode.transcript import Transcript
from ragen_tasks.errors import ServerError, raised_in_words
from ragen_tasks.utils.importing import load_function
from ragen_tasks.utils.threads import Caller, TookTooLong

#: Scores an episode that has ended, given its instance. It raises `ServerError` if it has no score to give.
Outcome = Callable[[Transcript, dict[str, Any]], Awaitable[float]]


class OutcomeError(ServerError):
    """The user's function raised, hung or gave no number. That is no mistake of the model's."""


class FunctionOutcome:
    """`outcome: file.py:function`. The function gets copies, in which `transcript.answer` is "" if there was none.

    Args:
        reference: Names the function, which may be async.
        timeout: For each call, in seconds.
    """

    def __init__(self, reference: str, timeout: float) -> None:
        self._function = load_function(reference, "outcome", "transcript", "instance")
        self._name, self._timeout = f"the outcome function {reference.rpartition(':')[2]}", timeout

    async def __call__(self, transcript: Transcript, instance: dict[str, Any]) -> float:
        shown, caller = transcript.model_copy(update={"answer": transcript.answer or ""}, deep=True), Caller()
        try:
            value = await caller.call(partial(self._function, shown, users_copy(instance)), self._timeout)
        except TookTooLong:
            raise OutcomeError(f"{self._name} gave no answer in {self._timeout:g} s (step_timeout)") from None
        except Exception as error:
            raise OutcomeError(f"{self._name} raised {raised_in_words(error)}") from error
        finally:
            caller.stop()
        number = value.item() if getattr(value, "shape", None) == () else value  # NumPy's and torch's scalars
        if not isinstance(number, Real) or not math.isfinite(number):
            raise OutcomeError(f"{self._name} returned {value!r:.80}, which is no finite number")
        return float(number)
