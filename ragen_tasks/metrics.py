"""Scores, as pure functions over the rollouts of one instance."""

from collections.abc import Sequence
from statistics import fmean

from ragen_tasks.episode import Transcript


def success_rate(rollouts: Sequence[Transcript]) -> float:
    """The share of rollouts that the environment called a success.

    A task's score is the mean of this over instances. Rollouts of one instance are correlated, so the standard
    error is taken over these means and not over episodes.
    """
    return fmean(rollout.success for rollout in rollouts)
