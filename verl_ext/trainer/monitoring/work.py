"""What the actor's update computed, counted in the engine and summed up in the trainer."""

from typing import Any

from verl.utils.metric import AggregationType, Metric

from verl_ext.popmask.kernels.choice import failed_kernels

_COUNTS = ("tokens_computed", "tokens_backward", "tokens_separate")
_FALLBACK = "kernel_fallback"


def pass_metrics(computed: int, separate: int, has_backward: bool, ranks: int) -> dict[str, Metric]:
    """One micro-batch's share. verl sums over micro-batches, but takes the mean over `ranks`."""
    counts = zip(_COUNTS, (computed, computed if has_backward else 0, separate), strict=True)
    metrics = {name: Metric(AggregationType.SUM, count * ranks) for name, count in counts}
    return {**metrics, _FALLBACK: Metric(AggregationType.MAX, int(bool(failed_kernels())))}


def work_metrics(metrics: dict[str, Any], updates: int) -> dict[str, float]:
    """The step's totals, which are taken out of verl's `metrics`. There they are means over the `updates`."""
    totals = {f"ext/{name}": round(metrics.pop(f"actor/{name}") * updates) for name in _COUNTS}
    return {**totals, f"ext/{_FALLBACK}": int(metrics.pop(f"actor/{_FALLBACK}") > 0)}
