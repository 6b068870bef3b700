"""Scores, as pure functions over the rollouts of one instance.

A task's score is the mean over instances. Rollouts of one instance are correlated, so the standard error is taken over
instances too, and not over episodes.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean, stdev

from ragen_tasks.episode import StopReason, Transcript


def pass_at(k: int, rollouts: int, successes: int) -> float:
    """The chance that k of the rollouts, drawn without replacement, hold a success: 1 - C(n - c, k) / C(n, k).

    This is the unbiased estimator of Chen et al. (2021).
    """
    return 1 - math.comb(rollouts - successes, k) / math.comb(rollouts, k)


def entropy(outcomes: Iterable[Hashable]) -> float:
    """-sum p ln p, in nats, where p is each distinct outcome's share."""
    counts = Counter(outcomes).values()
    total = sum(counts)
    return sum(count / total * math.log(total / count) for count in counts)


def standardised(scores: Sequence[float]) -> list[float]:
    """GRPO's advantages: (R - mean) / (sample deviation + 1e-6)."""
    if len(set(scores)) < 2:
        return [0.0] * len(scores)
    mean, spread = fmean(scores), stdev(scores)
    return [(score - mean) / (spread + 1e-6) for score in scores]


def instance_scores(rollouts: Sequence[Transcript]) -> dict[str, float]:
    """Every metric that these rollouts allow. Those that a server's failure ended count only in `failure_rate`."""
    played = [rollout for rollout in rollouts if rollout.stop_reason is not StopReason.FAILED]
    scores: dict[str, float | None] = {"failure_rate": 1 - len(played) / len(rollouts)}
    if played:
        scores |= _outcomes(played, asked=len(rollouts)) | _replies(played)
        for name in sorted({name for rollout in played for name in rollout.metrics} - set(scores)):
            scores[name] = fmean(rollout.metrics[name] for rollout in played if name in rollout.metrics)
    return {name: score for name, score in scores.items() if score is not None}


def _outcomes(rollouts: Sequence[Transcript], asked: int) -> dict[str, float | None]:
    n, successes = len(rollouts), sum(rollout.success for rollout in rollouts)
    plans = [tuple(action for turn in rollout.turns for action in turn.actions) for rollout in rollouts]
    ks = sorted({*(2**power for power in range(asked.bit_length())), asked} - {1})
    return {
        "success_rate": successes / n,
        **({f"success_rate_{rollouts[0].grade}": successes / n} if rollouts[0].grade else {}),
        **{f"pass@{k}": pass_at(k, n, successes) for k in ks if k <= n},
        "rollout_entropy": entropy(plans) if n > 1 else None,
        "reward_std": stdev(rollout.score for rollout in rollouts) if n > 1 else None,
        "response_length": fmean(map(len, plans)),
        "overflow_rate": fmean(rollout.stop_reason is StopReason.CONTEXT_OVERFLOW for rollout in rollouts),
    }


def _replies(rollouts: Sequence[Transcript]) -> dict[str, float | None]:
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    tokens, invalid = _total(turn.reply_tokens for turn in turns), sum(turn.invalid_actions for turn in turns)
    contexts = [[_total([turn.prompt_tokens, turn.reply_tokens]) for turn in rollout.turns] for rollout in rollouts]
    peaks = [None if None in sizes else max(size or 0 for size in sizes) for sizes in contexts if sizes]
    return {
        "response_tokens": _ratio(tokens, len(rollouts)),
        "peak_context_tokens": _ratio(_total(peaks), len(peaks)),
        "token_entropy": _ratio(_total(turn.entropy for turn in turns), tokens),
        "malformed_rate": _ratio(sum(not turn.well_formed for turn in turns), len(turns)),
        "invalid_action_rate": _ratio(invalid, invalid + sum(len(turn.actions) for turn in turns)),
        "cut_rate": _ratio(_total(turn.cut for turn in turns), len(turns)),
    }


def _total(values: Iterable[float | None]) -> float | None:
    """The sum, if there are values and all are known."""
    values = list(values)
    return None if not values or None in values else sum(value or 0 for value in values)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def coarse_entropy(logprobs: Iterable[float]) -> float:
    """The entropy of a distribution of which only the likeliest tokens are known, with the rest as one outcome.

    Merging outcomes never raises entropy, so this is a lower bound.
    """
    chances = [math.exp(logprob) for logprob in logprobs]
    return -sum(p * math.log(p) for p in [*chances, 1 - sum(chances)] if p > 0)
