"""What the actor's update computed, counted in the engine and summed up in the trainer."""

from collections.abc import Sequence
from typing import Any

from verl.utils.metric import AggregationType, Metric

from verl_ext.popmask.kernels.choice import failed_kernels

_COUNTS = ("tokens_computed", "tokens_backward", "tokens_separate")
_LARGEST = "max_pass_tokens"  # verl takes the largest over updates of a metric with "max" in its name
_FALLBACK = "kernel_fallback"


def pass_metrics(passes: Sequence[tuple[int, bool]], separate: int, ranks: int) -> dict[str, Metric]:
    """A rank's share of an update, from each pass's tokens and whether it had a backward pass.

    verl takes the mean of a sum over the `ranks`.
    """
    sizes = [tokens for tokens, _ in passes]
    counts = sum(sizes), sum(tokens for tokens, has_backward in passes if has_backward), separate
    metrics = {name: Metric(AggregationType.SUM, count * ranks) for name, count in zip(_COUNTS, counts, strict=True)}
    largest = {_LARGEST: max(sizes), _FALLBACK: int(bool(failed_kernels()))}
    return metrics | Metric.from_dict(largest, AggregationType.MAX)


def work_metrics(metrics: dict[str, Any], updates: int) -> dict[str, float]:
    """The step's figures, which are taken out of verl's `metrics`. There the counts are means over the `updates`."""
    return {
        **{f"ext/{name}": round(metrics.pop(f"actor/{name}") * updates) for name in _COUNTS},
        "ext/largest_pass_tokens": int(metrics.pop(f"actor/{_LARGEST}")),
        f"ext/{_FALLBACK}": int(metrics.pop(f"actor/{_FALLBACK}") > 0),
    }
