"""Plots of training runs by step: whether they learn, and if not, why."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from ragen_tasks.report.plots import Axis, Card, Plot, Point, Series
from ragen_tasks.report.runs import SavedRun
from ragen_tasks.results.played import Played
from ragen_tasks.results.stats import paired_difference
from ragen_tasks.results.steps import STEPS_FILE, Step

_STEP = Axis("Step", is_whole=True)
_MOST_WARNINGS = 8
_SUCCESS, _RETURN, _SPREAD = "ext/success_rate", "ext/reward", "ext/outcome_spread_fraction"

#: For each logged metric, its axis and how to read it. A share's axis ends in "%".
_PROGRESS = {
    _SUCCESS: (Axis("Training success %"), "Of each batch, before rejection."),
    _RETURN: (Axis("Training return"), "With format penalties."),
}
_CAUSES = {
    "ext/token_entropy": (Axis("Token entropy"), "A fall towards 0 ends exploration."),
    "ext/grad_norm": (Axis("Gradient norm"), "At 0 nothing is learnt. Runs seldom recover from a spike."),
    "ext/logprob_gap_max": (Axis("Largest gap, nats", is_log=True), "Sampler against trainer. Under 1e-3 in fp32."),
    "ext/largest_pass_tokens": (Axis("Largest pass, tokens"), "It sets the memory that an update needs."),
    _SPREAD: (Axis("Groups that differ %", (0, 100)), "Equal outcomes give GRPO no advantage."),
    "ext/malformed_rate": (Axis("Malformed replies %", (0, 100)), "If most are, begin with an SFT warm start."),
    "ext/kept_fraction": (Axis("Episodes kept %", (0, 100)), "Rejection drops the others before the update."),
    "ext/staleness": (Axis("Staleness"), "By how many updates the sampler's weights lag."),
}


class _Training(NamedTuple):
    name: str
    saved: Sequence[SavedRun]  # by split and step
    steps: Sequence[Step]

    def of_split(self, split: str) -> dict[int, SavedRun]:
        return {run.stage.step: run for run in self.saved if run.stage and run.stage.split == split}

    def validations(self, task: str) -> dict[int, SavedRun]:
        saved = self.of_split("validation").items()
        return {step: run for step, run in saved if task in run.tasks and run.tasks[task].rates}

    def logged(self, metric: str) -> dict[int, float]:
        """By step. The saved batches give success and return where nothing was logged."""
        values = {own.step: value for own in self.steps if (value := own.metrics.get(metric)) is not None}
        for step, run in self.of_split("train").items() if metric in _PROGRESS else ():
            parts = (played.rates.values() if metric == _SUCCESS else _returns(played) for played in run.tasks.values())
            if step not in values and (scores := [score for part in parts for score in part]):
                values[step] = fmean(scores)
        return dict(sorted(values.items()))


def training_cards(runs: Sequence[SavedRun]) -> Iterator[Card]:
    """One for each task, and one for all. A run has the same colour in every plot."""
    saved: dict[str, list[SavedRun]] = {}
    for run in (run for run in runs if run.stage or run.steps):
        saved.setdefault(run.stage.run if run.stage else run.name, []).append(run)
    trainings = [_Training(name, own, own[0].steps) for name, own in saved.items()]
    tasks = list(dict.fromkeys(task for own in saved.values() for run in own for task in run.tasks))
    for task in tasks or [""]:  # a run without tasks saves no episodes
        plots = [*_validation_plots(trainings, task), *_logged_plots(trainings, _PROGRESS, task)]
        if any(len(series.points) > 1 for plot in plots for series in plot.series):
            findings = [f"{own.name}: {text}" for own in trainings if (text := " ".join(_progress(own, task)))]
            yield Card("Is it learning?", [task] if task else None, plots, findings)
    if plots := list(_logged_plots(trainings, _CAUSES)):
        yield Card("If not, why?", tasks or None, plots, [text for own in trainings for text in _causes(own)])


def _validation_plots(trainings: Sequence[_Training], task: str) -> Iterator[Plot]:
    successes, returns = [], []
    for style, training in enumerate(trainings):
        of_success, of_return = [], []
        for step, run in training.validations(task).items():
            success, link = run.tasks[task].success(), run.address(task)
            assert success
            of_success.append(Point(step, 100 * success.mean, (100 * success.low, 100 * success.high), link=link))
            of_return.append(Point(step, fmean(_returns(run.tasks[task])), link=link))
        if of_success:
            successes.append(Series(training.name, style, of_success))
            returns.append(Series(training.name, style, of_return))
    if successes:
        note = "With 95% intervals. A point leads to its episodes."
        yield Plot(f"{task}-validation_success", _STEP, Axis("Validation success %"), successes, note)
        yield Plot(f"{task}-validation_return", _STEP, Axis("Validation return"), returns)


def _logged_plots(
    trainings: Sequence[_Training], metrics: dict[str, tuple[Axis, str]], task: str = ""
) -> Iterator[Plot]:
    """A point leads to its batch's episodes of `task`, where they were saved."""
    for metric, (axis, note) in metrics.items():
        scale, series = 100 if axis.label.endswith("%") else 1, []
        for style, training in enumerate(trainings):
            links = {step: run.address(task) for step, run in training.of_split("train").items() if task in run.tasks}
            values = [(step, value) for step, value in training.logged(metric).items() if value > 0 or not axis.is_log]
            if points := [Point(step, scale * value, link=links.get(step)) for step, value in values]:
                series.append(Series(training.name, style, points))
        if series:
            yield Plot(f"training-{metric.removeprefix('ext/')}", _STEP, axis, series, note)


def _progress(training: _Training, task: str) -> Iterator[str]:
    if len(validations := training.validations(task)) > 1:
        start, end = min(validations), max(validations)
        first, last = validations[start].tasks[task], validations[end].tasks[task]
        if change := paired_difference(last.shared_rates(first), first.rates):
            word = ("rose" if change.mean > 0 else "fell") if change.separable else "did not clearly change"
            mean, low, high = (f"{100 * share:+.1f}" for share in change[:3])
            yield f"Validation success {word} from step {start} to {end}: {mean} points ({low} to {high})."
    returns = list(training.logged(_RETURN).values())
    if third := len(returns) // 3:
        early, late = fmean(returns[:third]), fmean(returns[-third:])
        yield f"The training return was {early:.3g} in the run's first third, and {late:.3g} in its last."


def _causes(training: _Training) -> Iterator[str]:
    spreads = list(training.logged(_SPREAD).values())
    if idle := spreads.count(0):
        yield f"{training.name}: In {idle} of {len(spreads)} steps, no instance's rollouts differed in outcome."
    warnings = [f"{training.name}, step {own.step}: {text}" for own in training.steps for text in own.warnings]
    yield from warnings[:_MOST_WARNINGS]
    if len(warnings) > _MOST_WARNINGS:
        yield f"{training.name}: Later warnings are in its {STEPS_FILE}."


def _returns(played: Played) -> list[float]:
    """Of each instance, with penalties, as training logs it."""
    return [fmean(one.score for one in played.scored(instance)) for instance in played.rates]
