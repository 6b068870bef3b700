"""Runs side by side as text, with paired differences."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.report.published import Paper
from ragen_tasks.report.runs import SavedRun
from ragen_tasks.results.outcomes import FAILED
from ragen_tasks.results.played import Played
from ragen_tasks.results.stats import Difference, paired_difference, standard_error

Scores = Mapping[str, float]  # by instance id

_SHARE = re.compile(r"(success_\w+|\w+_rate|\w+_recall|pass@\d+|em|f1|contains)(/.*)?")
_UNKNOWN = "-"
_ABOUT_DIFFERENCES = (
    "A difference is paired over the instances that both runs scored, with its 95% interval; * is p < 0.05."
)


class _Figure(NamedTuple):
    """A run's score on one set of instances, or the unweighted mean of several. It is unknown if a part is empty."""

    parts: Sequence[Scores]

    def score(self, is_share: bool, with_error: bool = True) -> str:
        if not all(self.parts):
            return _UNKNOWN
        mean = _number(fmean(fmean(part.values()) for part in self.parts), is_share)
        if not with_error or min(map(len, self.parts)) < 2:
            return mean
        error = math.hypot(*(standard_error(list(part.values())) for part in self.parts)) / len(self.parts)
        return f"{mean} ± {_number(error, is_share)}"

    def minus(self, other: "_Figure", is_share: bool) -> Difference | None:
        """Each instance's difference is scaled, so that every part weighs the same."""
        pairs = zip(self.parts, other.parts, strict=True)
        gaps = [[score - theirs[key] for key, score in own.items() if key in theirs] for own, theirs in pairs]
        if not all(gaps):
            return None
        usual_size = fmean(map(len, gaps))
        scaled = [gap * usual_size / len(part) for part in gaps for gap in part]
        by_place = {str(place): gap for place, gap in enumerate(scaled)}
        return paired_difference(by_place, dict.fromkeys(by_place, 0.0), 1.0 if is_share else math.inf)


def final_runs(runs: Sequence[SavedRun]) -> list[SavedRun]:
    """A training run counts by its last validation, or else by its last batch."""
    last = {run.stage.run: run for run in runs if run.stage}  # they come sorted by split and step
    return [run for run in runs if not run.stage or last[run.stage.run] is run]


def comparison(runs: Sequence[SavedRun], metric: str) -> str:
    """A Markdown table with a row for each task, and each later run's difference from the first."""
    _check_metric(runs, metric)
    is_share, tasks = bool(_SHARE.fullmatch(metric)), list(dict.fromkeys(task for run in runs for task in run.tasks))
    sets: dict[str, list[tuple[str, str]]] = {}
    for task in tasks:
        known = (name for run in runs if task in run.tasks for name in run.tasks[task].by_metric)
        sources = sorted({name for name in known if name.startswith(f"{metric}/")})
        sets[task] = [(task, metric)]
        if len(sources) > 1:
            sets |= {f"{task}: {name.partition('/')[2]}": [(task, name)] for name in sources}
            sets[f"{task}: mean of data sets"] = [(task, name) for name in sources]
    if len(scored := [task for task in tasks if any(_scores(run, task, metric) for run in runs)]) > 1:
        sets[f"Mean of {len(scored)} tasks"] = [(task, metric) for task in scored]

    first, *later = runs
    rows = [["Task", first.name, *(text for run in later for text in (run.name, "Difference"))]]
    for label, parts in sets.items():
        base, *others = (_Figure([_scores(run, *part) for part in parts]) for run in runs)
        rows.append([label, base.score(is_share)])
        for run, figure in zip(later, others, strict=True):
            is_paired = not (run.is_training_batch or first.is_training_batch)
            difference = figure.minus(base, is_share) if is_paired else None
            rows[-1] += [figure.score(is_share), _in_words(difference, is_share)]
    caption = [f"{metric}{' in percent' if is_share else ''}, with its standard error over instances."]
    caption += [f"Differences are from {first.name}. {_ABOUT_DIFFERENCES}"] if later else []
    return _page(rows, [*caption, *_remarks(runs)])


def beside_paper(runs: Sequence[SavedRun], paper: Paper) -> str:
    """A Markdown table in the paper's layout: a row for each run, and then the paper's own rows."""
    columns = [_in_columns(run, paper) for run in runs]
    figures = [[*(_Figure([scores]) for scores in own), _Figure(own)] for own in columns]
    rows = [["", *paper.data_sets, "Mean"]]
    for run, own in zip(runs, figures, strict=True):
        rows.append([run.name, *(figure.score(True, with_error=False) for figure in own)])
        if run is not runs[0] and not (run.is_training_batch or runs[0].is_training_batch):
            differences = [figure.minus(base, True) for figure, base in zip(own, figures[0], strict=True)]
            rows.append([f"  minus {runs[0].name}", *(_in_words(one, True, False) for one in differences)])
    rows += [[f"Published: {name}", *cells] for name, cells in paper.rows.items()]
    caption = [f"{paper.metric} in percent. {paper.about}"]
    caption += ["Differences are paired over instances; * is p < 0.05."] if len(runs) > 1 else []
    return _page(rows, [*caption, *_remarks(runs)])


def _in_columns(run: SavedRun, paper: Paper) -> list[Scores]:
    """A run's scores on each of the paper's data sets, known by the name of a task or of a mixed file's source."""
    found: dict[str, tuple[str, Scores]] = {}
    for task, played in run.tasks.items():
        by_source = {name: own for name, own in played.by_metric.items() if name.startswith(f"{paper.metric}/")}
        by_source = {name: own for name, own in by_source.items() if paper.data_set_in(name)}
        for name, scores in (by_source or {task: played.by_metric.get(paper.metric, {})}).items():
            if scores and (data_set := paper.data_set_in(name)):
                if data_set in found:
                    raise InputError(
                        f"{run.name} has {data_set} twice, in {found[data_set][0]} and {task}. Choose with --tasks."
                    )
                found[data_set] = task, scores
    if not found:
        raise InputError(
            f"{run.name} has no {paper.metric} on any of {', '.join(paper.data_sets)}. A data set is known by the "
            "name of its task, or by a question file's `data_source` column."
        )
    return [found[data_set][1] if data_set in found else {} for data_set in paper.data_sets]


def _scores(run: SavedRun, task: str, metric: str) -> Scores:
    return run.tasks[task].by_metric.get(metric, {}) if task in run.tasks else {}


def _check_metric(runs: Sequence[SavedRun], metric: str) -> None:
    known = {name for run in runs for played in run.tasks.values() for name in played.by_metric}
    if metric not in known:
        raise InputError(f"--metric: no run has {metric!r}. {suggest(metric, known)}")


def _remarks(runs: Sequence[SavedRun]) -> list[str]:
    """What makes a run's figures less comparable. Tasks with the same remark share a line."""
    tasks_of: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for task, played in run.tasks.items():
            base = runs[0].tasks.get(task) if run is not runs[0] else None
            for remark in _remarks_on(played, base):
                tasks_of.setdefault((run.name, remark), []).append(task)
    return [f"- {name} on {', '.join(tasks)}: {remark}." for (name, remark), tasks in tasks_of.items()]


def _remarks_on(played: Played, base: Played | None) -> list[str]:
    remarks = list(played.notes)
    if not played.failures_lose and (failed := sum(one.outcome == FAILED for one in played.episodes)):
        remarks.append(f"{failed} of {len(played.episodes)} episodes are left out for an infrastructure error")
    if base and base.rates.keys() != played.rates.keys():
        remarks.append(f"it shares {len(base.rates.keys() & played.rates.keys())} instances with the first run")
    if base and (unlike := played.other_prompts(base)):
        remarks.append(f"{unlike} instances had another prompt than in the first run")
    return remarks


def _number(value: float, is_share: bool, sign: str = "") -> str:
    if is_share:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}.3f}"


def _in_words(difference: Difference | None, is_share: bool, with_interval: bool = True) -> str:
    if difference is None:
        return _UNKNOWN
    mean, low, high = (_number(value, is_share, "+") for value in difference[:3])
    star = "*" if difference.separable else ""
    return f"{mean}{star} ({low} to {high})" if with_interval else f"{mean}{star}"


def _page(rows: Sequence[Sequence[str]], below: Sequence[str]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    lines = [" | ".join([label.ljust(first), *map(str.rjust, rest, widths)]) for label, *rest in cells]
    return "\n".join([*(f"| {line} |" for line in lines), "", *below])
