"""Intervals and paired tests. The unit is the instance, since the rollouts of one instance are correlated."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


class Difference(NamedTuple):
    """The mean of paired differences, its 95% interval, and the p-value of "no difference"."""

    mean: float
    low: float
    high: float
    p: float
    pairs: int

    @property
    def separable(self) -> bool:
        return self.p < 0.05


def standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def success_interval(rates: Sequence[float], episodes: int) -> Estimate:
    """Wilson's interval for the mean of the instances' success rates, which come from so many episodes in all.

    Its sample size is the effective one, n = p (1 - p) / se^2, held between the numbers of instances and of episodes.
    Unlike p ± 1.96 se, it keeps a width at 0% and 100%, where n is the number of instances.
    """
    p, error = fmean(rates), standard_error(rates)
    n = max(len(rates), min(p * (1 - p) / error**2, episodes)) if error else len(rates)
    centre, half = p + Z**2 / (2 * n), Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
    low, high = ((centre + side * half) / (1 + Z**2 / n) for side in (-1, 1))
    return Estimate(p, min(max(low, 0.0), p), max(min(high, 1.0), p))


def paired_difference(first: Mapping[str, float], second: Mapping[str, float], most: float = 1.0) -> Difference | None:
    """First minus second, over the instances that both played. None if there are none.

    The test flips the signs of the differences d, in its normal approximation: z = (|sum d| - c) / sqrt(sum d^2), where
    the smallest |d| above 0 is the continuity correction c. With one rollout that is McNemar's test. The interval uses
    the same spread, so it leaves out 0 just when p < 0.05, and errs on the wide side for a large difference. `most` is
    the largest difference that there can be, which is 1 for shares. Without such a limit, as for tokens, a large
    difference is the rule, so its interval holds the shifts that the uncorrected test accepts, much as Student's does.
    """
    gaps = [rate - second[instance] for instance, rate in first.items() if instance in second]
    if not gaps:
        return None
    m, mean, spread = len(gaps), fmean(gaps), math.hypot(*gaps)
    if spread:
        correction = min(abs(gap) for gap in gaps if gap)
        p, half = 2 * NormalDist().cdf(-max(abs(m * mean) - correction, 0) / spread), (Z * spread + correction) / m
        if math.isinf(most) and p < 0.05:
            half = min(half, Z * stdev(gaps) * math.sqrt((m - 1) / m / (m - Z**2)))
    else:  # Wilson's bound on the share of instances that might yet differ
        p, half = 1.0, most * Z**2 / (m + Z**2) if math.isfinite(most) else 0.0
    return Difference(mean, max(mean - half, -most), min(mean + half, most), p, m)
