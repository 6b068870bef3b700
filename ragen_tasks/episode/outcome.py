"""An episode's score from the user's function, in place of the environment's rewards."""

import math
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol

from ragen_tasks.episode.instances import users_copy
from ragen_tasks.episode.transcript import Transcript
from ragen_tasks.errors import ServerError
from ragen_tasks.settings.spec import TaskSpec
from ragen_tasks.user_code.blame import BadResult, in_words
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.user_code.loading import load_function
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.user_code.shared_state import must_run_alone


class Score(NamedTuple):
    """What an episode is worth. Without `success`, the reward decides that."""

    reward: float
    success: bool | None = None


class Outcome(Protocol):
    """Scores an episode that has ended, given its instance. It raises `ServerError` if it has no score to give."""

    name: str

    async def __call__(self, transcript: Transcript, instance: dict[str, Any]) -> Score: ...


class FunctionOutcome:
    """`outcome: file.py:function`. The function gets copies, in which `transcript.answer` is "" if there was none."""

    def __init__(self, reference: str, settings: TaskSpec) -> None:
        self._function = load_function(reference, "outcome", "transcript", "instance")
        self.name = f"the outcome function {reference.rpartition(':')[2]}"
        at_home = settings.max_open_envs == 1 or must_run_alone(self._function)
        self._runner = Runner(self.name, settings.code_timeout, at_home=at_home)
        self._last_scored: tuple[Transcript, dict[str, Any]] | None = None

    async def __call__(self, transcript: Transcript, instance: dict[str, Any]) -> Score:
        """A failure is the model's only if it repeats, while an episode that had a score still gets one."""
        try:
            return await self._score(transcript, instance)
        except ServerError:
            raise
        except Exception:
            try:
                if self._last_scored:
                    await self._score(*self._last_scored)
            except Exception as error:
                raise ServerError(f"{in_words(self.name, error)}, also on an episode that it had scored") from error
        return await self._score(transcript, instance)

    async def _score(self, transcript: Transcript, instance: dict[str, Any]) -> Score:
        shown = transcript.model_copy(update={"answer": transcript.answer or ""}, deep=True)
        call = partial(self._runner.call, partial(self._function, shown, users_copy(instance)))
        try:
            value = await self._runner.patiently(call)
        except TookTooLong as error:
            raise BadResult(f"{self.name} {error} (step_timeout)") from None
        fields = value if isinstance(value, Mapping) else {"reward": value}
        reward, success = (_plain(fields.get(key)) for key in Score._fields)
        is_number = isinstance(reward, Real) and math.isfinite(reward)
        if not is_number or success not in (None, True, False) or fields.keys() - set(Score._fields):
            expected = 'finite number, nor {"reward": a number, "success": True or False}'
            raise BadResult(f"{self.name} returned {value!r:.80}, which is no {expected}")
        self._last_scored = transcript, instance
        return Score(float(reward), None if success is None else bool(success))


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value  # NumPy's and torch's scalars
