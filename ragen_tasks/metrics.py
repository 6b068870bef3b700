"""Scores, as pure functions over the rollouts of one instance.

A task's score is the mean over instances. Rollouts of one instance are correlated, so the standard error is taken over
instances too, and not over episodes.
"""

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean, stdev

from ragen_tasks.episode import StopReason, Transcript

#: Rewards that differ by less than this differ by rounding.
TOLERANCE = 1e-9


@dataclass(frozen=True)
class TokenTotals:
    """What the turns of some episodes came to. A context counts at every call that it was given to."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    uncounted_calls: int = 0  # for which the backend did not give both numbers
    uncached_input_tokens: int = 0

    @classmethod
    def of(cls, transcripts: Iterable[Transcript]) -> "TokenTotals":
        """The totals of these episodes, with those that failed."""
        transcripts = list(transcripts)
        turns = [turn for transcript in transcripts for turn in transcript.turns]
        return cls(
            calls=len(turns),
            input_tokens=sum(turn.prompt_tokens or 0 for turn in turns),
            output_tokens=sum(turn.reply_tokens or 0 for turn in turns),
            uncounted_calls=sum(turn.prompt_tokens is None or turn.reply_tokens is None for turn in turns),
            uncached_input_tokens=sum(transcript.uncached_input_tokens or 0 for transcript in transcripts),
        )

    def __add__(self, other: "TokenTotals") -> "TokenTotals":
        return TokenTotals(*map(operator.add, astuple(self), astuple(other)))

    def __str__(self) -> str:
        if self.uncounted_calls and not (self.input_tokens or self.output_tokens):
            return f"{self.calls:,} calls, whose tokens the backend does not count"
        missing = (
            f", and more in {self.uncounted_calls:,} that were not counted in full" if self.uncounted_calls else ""
        )
        return f"{self.input_tokens:,} input and {self.output_tokens:,} output tokens in {self.calls:,} calls{missing}"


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


def standardised(scores: Sequence[float], by_std: bool = True) -> list[float]:
    """GRPO's advantages in one group: (R - mean) / (sample standard deviation + 1e-6), or R - mean alone.

    They are 0 in a group of one, and where the scores are equal but for rounding.
    """
    if not scores or max(scores) - min(scores) <= TOLERANCE:
        return [0.0] * len(scores)
    mean, scale = fmean(scores), stdev(scores) + 1e-6 if by_std else 1.0
    return [(score - mean) / scale for score in scores]


def instance_scores(rollouts: Sequence[Transcript]) -> dict[str, float]:
    """Every metric that these rollouts allow. Those with an infrastructure error count only in `failure_rate`."""
    played = [rollout for rollout in rollouts if rollout.stop_reason is not StopReason.FAILED]
    scores: dict[str, float | None] = {"failure_rate": 1 - len(played) / len(rollouts)}
    if played:
        scores |= _outcomes(played, asked=len(rollouts)) | _replies(played) | _errors(played)
        for name in sorted({name for rollout in played for name in rollout.metrics} - set(scores)):
            scores[name] = fmean(rollout.metrics[name] for rollout in played if name in rollout.metrics)
    return {name: score for name, score in scores.items() if score is not None}


def of_source(source: str | None, scores: Mapping[str, float]) -> dict[str, float]:
    """Scores under the names that they have for one data set of a mixed file.

    >>> of_source("Natural Questions, dev", {"em": 1.0}), of_source(None, {"em": 1.0})
    ({'em/Natural_Questions_dev': 1.0}, {})
    """
    label = re.sub(r"[^\w.-]+", "_", source or "")  # lm-eval and verl split names at commas, slashes and `@`
    return {f"{name}/{label}": score for name, score in scores.items() if label}


def macro_terms(scores: Mapping[str, float]) -> dict[str, tuple[str, float]]:
    """What one instance adds to each macro average: its data set, and its score.

    >>> macro_terms({"em": 1.0, "em/nq": 1.0})
    {'em_macro': ('nq', 1.0)}
    """
    parts = ((name.partition("/"), score) for name, score in scores.items())
    return {f"{name}_macro": (source, score) for (name, _, source), score in parts if source and name in scores}


def macro_average(terms: Iterable[tuple[str, float]]) -> float:
    """The unweighted mean over data sets of each one's mean.

    >>> macro_average([("nq", 1.0), ("nq", 1.0), ("nq", 1.0), ("bamboogle", 0.0)])
    0.5
    """
    scores_of: dict[str, list[float]] = defaultdict(list)
    for source, score in terms:
        scores_of[source].append(score)
    return fmean(map(fmean, scores_of.values()))


def _outcomes(rollouts: Sequence[Transcript], asked: int) -> dict[str, float | None]:
    n, successes = len(rollouts), sum(rollout.success for rollout in rollouts)
    plans = [tuple(move for turn in rollout.turns for move in turn.moves) for rollout in rollouts]
    ks = sorted({*(2**power for power in range(asked.bit_length())), asked} - {1})
    return {
        "success_rate": successes / n,
        **({f"success_rate_{rollouts[0].grade}": successes / n} if rollouts[0].grade else {}),
        **{f"pass@{k}": pass_at(k, n, successes) for k in ks if k <= n},
        "mean_return": fmean(sum(turn.reward for turn in rollout.turns) for rollout in rollouts),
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
    uncached = _total(rollout.uncached_input_tokens for rollout in rollouts if rollout.turns)
    return {
        "input_tokens": _ratio(_total(turn.prompt_tokens for turn in turns), len(rollouts)),
        "uncached_input_tokens": _ratio(uncached, len(rollouts)),
        "response_tokens": _ratio(tokens, len(rollouts)),
        "peak_context_tokens": _ratio(_total(peaks), len(peaks)),
        "token_entropy": _ratio(_total(turn.entropy for turn in turns), tokens),
        "malformed_rate": _ratio(sum(not turn.well_formed for turn in turns), len(turns)),
        "invalid_action_rate": _ratio(invalid, invalid + sum(len(turn.moves) for turn in turns)),
        "cut_rate": _ratio(_total(turn.cut for turn in turns), len(turns)),
    }


def _errors(rollouts: Sequence[Transcript]) -> dict[str, float | None]:
    """The tools' rates are shares of the calls that ran."""
    errors = [call.error for rollout in rollouts for call in rollout.own_tool_calls()]
    return {
        "code_error_rate": fmean(rollout.stop_reason is StopReason.CODE_ERROR for rollout in rollouts),
        "tool_error_rate": _ratio(errors.count("raised"), len(errors)),
        "tool_timeout_rate": _ratio(errors.count("timeout"), len(errors)),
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
