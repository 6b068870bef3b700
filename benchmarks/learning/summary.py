"""A table and a plot of the finished runs."""

import json
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy.stats import t

Runs = dict[str, list[dict[str, Any]]]  # an experiment's seeds


def interval(shares: list[float]) -> str:
    """The mean in percent, with the half-width of Student's 95% interval over the seeds."""
    if len(shares) < 2:
        return "".join(f"{100 * share:.1f}" for share in shares)
    half = t.ppf(0.975, len(shares) - 1) * stdev(shares) / len(shares) ** 0.5
    return f"{100 * fmean(shares):.1f} ± {100 * half:.1f}"


def summarise(folder: Path, names: list[str]) -> None:
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*/result.json"))]
    runs = {name: own for name in names if (own := [result for result in results if result["experiment"] == name])}
    print("| Experiment | Before | After | Gain | Each seed | In training | Wrong boards | Pops before, after |")
    print("|---" * 8 + "|")
    for name, own in runs.items():
        before, after, wrong = (
            [run[part]["success_rate"] for run in own if part in run] for part in ("before", "after", "wrong_board")
        )
        gains = [late - early for early, late in zip(before, after, strict=False)]
        seeds = ", ".join(f"{100 * share:.1f}" for share in after or before)
        pops = ", ".join(
            f"{fmean(run[part]['pops'] for run in own):.2f}" for part in ("before", "after") if part in own[0]
        )
        training = [fmean(run["curve"]) for run in own if "curve" in run]
        cells = [name, *map(interval, (before, after, gains)), seeds, *map(interval, (training, wrong)), pops]
        print(f"| {' | '.join(cells)} |")
    if trained := {name: own for name, own in runs.items() if "curve" in own[0]}:
        plot(trained, folder / "curves.png")


def plot(runs: Runs, path: Path) -> None:
    """A panel for each first word of the names. A line is the mean over the seeds, and its band their range."""
    from matplotlib.figure import Figure

    panels = {word: list(names) for word, names in groupby(runs, lambda name: name.split("-")[0])}
    figure = Figure(figsize=(3.4 * len(panels), 3.6), layout="constrained")
    for axes, (word, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name in names:
            width = max(1, len(runs[name][0]["curve"]) // 20)
            curves = 100 * np.array([np.convolve(run["curve"], np.ones(width) / width, "valid") for run in runs[name]])
            steps = np.arange(curves.shape[1]) + width
            axes.plot(steps, curves.mean(axis=0), label=name)
            axes.fill_between(steps, curves.min(axis=0), curves.max(axis=0), alpha=0.15)
        axes.set(title=word, xlabel="step", ylabel="success in training batches, %", ylim=(0, 100))
        if len(names) > 1:
            axes.legend(fontsize=7, frameon=False)
    figure.savefig(path, dpi=110)
