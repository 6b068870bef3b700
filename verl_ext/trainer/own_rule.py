"""A user's rejection rule."""

import inspect
import math
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Real

import numpy as np

from ragen_tasks.episode import Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.user_code.loading import load_object
from verl_ext.advantages import Floats, members
from verl_ext.watchdog import run_watched

_KEY = "ext.rejection.rule"


class OwnRule:
    """`function(rewards, transcripts)` scores the rollouts of one instance, and the best groups are kept.

    Args:
        reference: `file.py:function` or `module:function`.
        hang_seconds: How long one call may take.
    """

    def __init__(self, reference: str, hang_seconds: float) -> None:
        self._name, self._hang_seconds = f"{_KEY}={reference}", hang_seconds
        self._function = load_object(reference, _KEY)
        try:
            inspect.signature(self._function).bind([], [])
            is_usable = not inspect.iscoroutinefunction(self._function)
        except (TypeError, ValueError):
            is_usable = False
        if not is_usable:
            raise InputError(f"{self._name} must be a plain function of (rewards, transcripts) that gives a number.")

    def scores(self, rewards: Floats, transcripts: Sequence[Transcript], groups: Sequence[str]) -> Floats:
        """For each episode, its group's score. A call that gives no number raises `RuntimeError`."""
        rows_of_groups = list(members(groups).values())
        calls = [
            partial(self._function, rewards[rows], [transcripts[row].model_copy(deep=True) for row in rows])
            for rows in rows_of_groups
        ]
        scores = np.zeros(len(groups))
        for rows, output in zip(rows_of_groups, run_watched(calls, self._hang_seconds), strict=True):
            scores[rows] = self._checked(output, transcripts[rows[0]])
        return scores

    def _checked(self, output: Future[object], first: Transcript) -> float:
        place = f"{self._name}, on {first.task} instance {first.instance!r},"
        try:
            score = output.result()
        except (Exception, SystemExit) as error:
            raise RuntimeError(f"{place} gave no score: {type(error).__name__}: {error}") from error
        if not isinstance(score, Real | np.bool_) or math.isnan(score):
            raise RuntimeError(f"{place} gave {score!r}. It must give one number for the group.")
        return float(score)
