"""Runs and tasks side by side, with paired differences."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.report.published import Paper
from ragen_tasks.report.runs import SavedRun
from ragen_tasks.report.typesetting import Numeric, Table
from ragen_tasks.results.outcomes import FAILED
from ragen_tasks.results.played import Played
from ragen_tasks.results.stats import paired_difference, standard_error

_SHARE = re.compile(r"(success_\w+|\w+_rate|\w+_recall|pass@\d+|(em|f1|contains)(_n\d+|_floor)?)(/.*)?")
_UNKNOWN = "-"
_ABOUT_DIFFERENCES = "A difference is paired over the instances that both scored, with its 95% interval; * is p < 0.05."


class _Part(NamedTuple):
    """A run's episodes of one task, or of one data set in a task's mixed file."""

    played: Played
    source: str = ""

    def scores(self, metric: str) -> dict[str, float]:
        return self.played.by_metric.get(f"{metric}/{self.source}" if self.source else metric, {})

    def gaps(self, base: "_Part", metric: str) -> list[float]:
        own, theirs = self.scores(metric), base.scores(metric)
        return [own[key] - theirs[key] for key in self.played.shared_with(base.played) if key in own and key in theirs]


_NOT_PLAYED = _Part(Played("", {}, None))


class _Figure(NamedTuple):
    """A run's score on one part, or the unweighted mean of several. It is unknown if a part has no score."""

    label: str
    run: SavedRun
    parts: Sequence[_Part]
    base: "_Figure | None" = None  # what it is compared with

    @property
    def played(self) -> Played:
        """Of its first part."""
        return self.parts[0].played

    def score(self, metric: str, with_error: bool = True) -> str:
        values = [list(part.scores(metric).values()) for part in self.parts]
        if not all(values):
            return _UNKNOWN
        mean = _number(fmean(map(fmean, values)), metric)
        if not with_error or min(map(len, values)) < 2:
            return Numeric(mean)
        return Numeric(f"{mean} ± {_number(math.hypot(*map(standard_error, values)) / len(values), metric)}")

    def difference(self, metric: str, with_interval: bool = True) -> str:
        """Each instance's difference is scaled, so that every part weighs the same."""
        if self.base is None:
            return ""
        gaps = [own.gaps(theirs, metric) for own, theirs in zip(self.parts, self.base.parts, strict=True)]
        if not all(gaps) or self.run.is_training_batch or self.base.run.is_training_batch:
            return _UNKNOWN
        usual_size = fmean(map(len, gaps))
        scaled = [gap * usual_size / len(part) for part in gaps for gap in part]
        by_place = {str(place): gap for place, gap in enumerate(scaled)}
        found = paired_difference(by_place, dict.fromkeys(by_place, 0.0), 1.0 if _SHARE.fullmatch(metric) else math.inf)
        assert found
        mean, low, high = (_number(value, metric, "+") for value in found[:3])
        return Numeric(mean + "*" * found.separable + (f" ({low} to {high})" if with_interval else ""))


def comparison(runs: Sequence[SavedRun], metrics: Sequence[str], baseline: str | None = None) -> Table:
    """Each run's scores on each task, and their differences from what `_base` chooses."""
    _check_known("--metric", metrics, {name for run in runs for own in run.tasks.values() for name in own.by_metric})
    _check_known("--baseline", [baseline] if baseline else [], {task for run in runs for task in run.tasks})
    tasks = dict.fromkeys(task for run in runs for task in run.tasks)
    plain = [_Figure(task, run, [_Part(run.tasks[task])]) for task in tasks for run in runs if task in run.tasks]
    paired = [figure._replace(base=_base(figure, plain, baseline)) for figure in plain]

    figures: list[_Figure] = []
    for task in tasks:
        figures += _with_data_sets([figure for figure in paired if figure.label == task], metrics)
    scored = list(dict.fromkeys(one.label for one in plain if any(map(one.parts[0].scores, metrics))))
    is_across_tasks = any(figure.base and figure.base.label != figure.label for figure in paired)
    if len(scored) > 1 and not is_across_tasks:  # a mean over memory rules would say nothing
        figures += _means(runs, scored)

    names = [f"{metric} in percent" if _SHARE.fullmatch(metric) else metric for metric in metrics]
    caption = [f"{', '.join(names)}, {'each ' * (len(names) > 1)}with its standard error over instances."]
    bases = list(dict.fromkeys(_name_of_base(figure) for figure in figures if figure.base))
    if bases:
        caption += [f"Differences are from {bases[0]}. " * (len(bases) == 1) + _ABOUT_DIFFERENCES]
    if len(metrics) == 1 and not is_across_tasks and bases in ([], [runs[0].name]):
        rows = _a_column_a_run(figures, runs, metrics[0])
    else:
        rows = _a_row_a_run(figures, metrics, names_bases=len(bases) > 1)
    return Table(rows, [*caption, *_remarks(paired)])


def _base(own: _Figure, figures: Sequence[_Figure], baseline: str | None) -> _Figure | None:
    """The `baseline` task, in its own run if that has it; else the first run of its task; else the first task with the
    same instances."""

    def sharing(others: Sequence[_Figure]) -> list[_Figure]:
        return [other for other in others if other is own or own.played.shared_with(other.played)]

    named = [one for one in figures if one.label == baseline != own.label]
    named.sort(key=lambda one: one.run is not own.run)
    of_its_task = [one for one in figures if one.label == own.label]
    first, *_ = sharing(named) or (of_its_task if len(of_its_task) > 1 or own.label == baseline else sharing(figures))
    return None if first is own else first


def _with_data_sets(of_one_task: Sequence[_Figure], metrics: Sequence[str]) -> Iterator[_Figure]:
    """These figures, and for a mixed file those of each data set and of their mean."""

    def narrowed(figure: _Figure, label: str, sources: Sequence[str]) -> _Figure:
        parts = [_Part(figure.played, source) for source in sources]
        base = figure.base and narrowed(figure.base, label, sources)
        return _Figure(f"{figure.label}: {label}", figure.run, parts, base)

    yield from of_one_task
    known = sorted({name for one in of_one_task for metric in metrics for name in _sources(one.played, metric)})
    if len(known) > 1:
        for label, sources in ({name: [name] for name in known} | {"mean of data sets": known}).items():
            yield from (narrowed(figure, label, sources) for figure in of_one_task)


def _means(runs: Sequence[SavedRun], tasks: Sequence[str]) -> list[_Figure]:
    """Of the runs that have all these tasks."""
    complete = [run for run in runs if run.tasks.keys() >= set(tasks)]
    label = f"Mean of {len(tasks)} tasks"
    means = [_Figure(label, run, [_Part(run.tasks[task]) for task in tasks]) for run in complete]
    return [*means[:1], *(mean._replace(base=means[0]) for mean in means[1:])]


def _a_column_a_run(figures: Sequence[_Figure], runs: Sequence[SavedRun], metric: str) -> list[list[str]]:
    by_label = {"Task": {run.name: [run.name, "Difference"] for run in runs}}
    for figure in figures:
        cells = by_label.setdefault(figure.label, {run.name: [_UNKNOWN, _UNKNOWN] for run in runs})
        cells[figure.run.name] = [figure.score(metric), figure.difference(metric) or _UNKNOWN]
    rows = [[label, *chain(*cells.values())] for label, cells in by_label.items()]
    return [row[:2] + row[3:] for row in rows]  # the first run has no difference


def _a_row_a_run(figures: Sequence[_Figure], metrics: Sequence[str], names_bases: bool) -> list[list[str]]:
    columns = [["Task", *(figure.label for figure in figures)]]
    if len({figure.run.name for figure in figures}) > 1:
        columns.append(["Run", *(figure.run.name for figure in figures)])
    if names_bases:
        columns.append(["Against", *map(_name_of_base, figures)])
    for metric in metrics:
        columns.append([metric, *(figure.score(metric) for figure in figures)])
        if any(figure.base for figure in figures):
            columns.append(["Difference", *(figure.difference(metric) for figure in figures)])
    return list(map(list, zip(*columns, strict=True)))


def _name_of_base(figure: _Figure) -> str:
    """By what differs."""
    if (base := figure.base) is None:
        return ""
    return ", ".join([base.label] * (base.label != figure.label) + [base.run.name] * (base.run is not figure.run))


def beside_paper(runs: Sequence[SavedRun], paper: Paper) -> Table:
    """The paper's layout: a row for each run, and then the paper's own rows."""
    rows, firsts, shown = [["", *paper.data_sets, "Mean"]], list[_Figure](), list[_Figure]()
    for run in runs:
        parts = _in_columns(run, paper)
        figures = [*(_Figure(part.played.task, run, [part]) for part in parts), _Figure("", run, parts)]
        rows.append([run.name, *(figure.score(paper.metric, with_error=False) for figure in figures)])
        if firsts:
            figures = [figure._replace(base=base) for figure, base in zip(figures, firsts, strict=True)]
            rows.append([f"  minus {runs[0].name}", *(figure.difference(paper.metric, False) for figure in figures)])
        firsts, shown = firsts or figures, shown + [figure for figure in figures if figure.label]
    rows += [[f"Published: {name}", *map(Numeric, cells)] for name, cells in paper.rows.items()]
    caption = [f"{paper.metric} in percent. {paper.about}"]
    caption += ["Differences are paired over instances; * is p < 0.05."] if len(runs) > 1 else []
    return Table(rows, [*caption, *_remarks(shown)])


def _in_columns(run: SavedRun, paper: Paper) -> list[_Part]:
    """A run's scores on each of the paper's data sets, known by the name of a task or of a mixed file's source."""
    found: dict[str, _Part] = {}
    for task, played in run.tasks.items():
        sources = [_Part(played, name) for name in _sources(played, paper.metric) if paper.data_set_in(name)]
        for part in sources or [_Part(played)]:
            if part.scores(paper.metric) and (data_set := paper.data_set_in(part.source or task)):
                if data_set in found:
                    raise InputError(
                        f"{run.name} has {data_set} twice, in {found[data_set].played.task} and {task}. "
                        "Choose with --tasks."
                    )
                found[data_set] = part
    if not found:
        raise InputError(
            f"{run.name} has no {paper.metric} on any of {', '.join(paper.data_sets)}. A data set is known by the "
            "name of its task, or by a question file's `data_source` column."
        )
    return [found.get(data_set, _NOT_PLAYED) for data_set in paper.data_sets]


def _sources(played: Played, metric: str) -> list[str]:
    return [name.partition("/")[2] for name in played.by_metric if name.startswith(f"{metric}/")]


def _check_known(option: str, names: Sequence[str], known: set[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{option}: no run has {unknown[0]!r}. {suggest(unknown[0], known)}")


def _remarks(figures: Sequence[_Figure]) -> list[str]:
    """What makes a run's figures less comparable. Tasks with the same remark share a line."""
    tasks_of: dict[tuple[str, str], dict[str, None]] = {}
    for figure in figures:
        for remark in _remarks_on(figure):
            tasks_of.setdefault((figure.run.name, remark), {})[figure.label] = None
    return [f"- {name} on {', '.join(tasks)}: {remark}." for (name, remark), tasks in tasks_of.items()]


def _remarks_on(figure: _Figure) -> Iterator[str]:
    played, base = figure.played, figure.base and figure.base.played
    yield from played.notes
    if not played.failures_lose and (failed := sum(one.outcome == FAILED for one in played.episodes)):
        yield f"{failed} of {len(played.episodes)} episodes are left out for an infrastructure error"
    if base and base.groups:
        shared = len(played.shared_rates(base).keys() & base.rates.keys())
        if shared < max(len(played.rates), len(base.rates)):
            yield f"it shares {shared} instances with {_name_of_base(figure)}"
        if base.task == played.task and (unlike := played.other_prompts(base)):
            yield f"{unlike} instances had another prompt than in {_name_of_base(figure)}"


def _number(value: float, metric: str, sign: str = "") -> str:
    if _SHARE.fullmatch(metric):
        return f"{100 * value:{sign}.1f}"
    is_large = abs(value) >= 100 or metric.endswith("_tokens")
    return f"{value:{sign},.0f}" if is_large else f"{value:{sign}.3f}"
