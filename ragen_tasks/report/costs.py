"""Plots of runs on the same instances: score against tokens, and against the number of questions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple

from ragen_tasks.episode.room import estimate_tokens
from ragen_tasks.report.plots import Axis, Card, Plot, Point, Series
from ragen_tasks.report.runs import SavedRun, final_runs
from ragen_tasks.results.outcomes import FAILED
from ragen_tasks.results.played import Played
from ragen_tasks.results.stats import Estimate, Z, standard_error, success_interval

_PEAK, _INPUT = "peak_context_tokens", "input_tokens"
_COSTS = {_PEAK: "Peak context tokens", _INPUT: "Input tokens", "uncached_input_tokens": "Uncached input tokens"}


class _Member(NamedTuple):
    run: SavedRun
    played: Played

    def score(self, metric: str, instances: Sequence[str]) -> Estimate:
        """In percent."""
        episodes = sum(len(self.played.scored(instance)) for instance in instances)
        found = success_interval([self.played.by_metric[metric][instance] for instance in instances], episodes)
        return Estimate(*(100 * share for share in found))


def cost_cards(runs: Sequence[SavedRun]) -> Iterator[Card]:
    """One for each set of instances that was played more than once."""
    groups: list[list[_Member]] = []
    for run in (run for run in final_runs(runs) if not run.is_training_batch):
        for played in (played for played in run.tasks.values() if played.rates):
            if group := next((group for group in groups if played.shared_with(group[0].played)), None):
                group.append(_Member(run, played))
            else:
                groups.append([_Member(run, played)])
    return (_card(group) for group in groups if len(group) > 1)


def _card(group: Sequence[_Member]) -> Card:
    has_f1 = all(own.played.by_metric.get("f1", {}).keys() == own.played.rates.keys() for own in group)
    metric, up = ("f1", Axis("F1 %", ())) if has_f1 else ("success_rate", Axis("Success %", ()))
    labels, first = _labels(group), group[0].played.task
    scores = [own.score(metric, list(own.played.rates)) for own in group]
    links = [own.run.address(own.played.task) for own in group]

    costs = [{name: list(own.played.by_metric.get(name, {}).values()) for name in _COSTS} for own in group]
    is_counted = all(own[_PEAK] and own[_INPUT] for own in costs)
    if not is_counted:  # then all are estimated, since an estimate and a count do not compare
        costs = [_estimated_costs(own.played) for own in group]
    shown = [name for name in _COSTS if all(own.get(name) for own in costs)]
    titles = {name: _COSTS[name] + ("" if is_counted else ", estimated") for name in shown}

    plots = []
    for name in shown:
        points = [_point(own[name], score, link) for own, score, link in zip(costs, scores, links, strict=True)]
        series = [
            Series(label, style, [point]) for style, (label, point) in enumerate(zip(labels, points, strict=True))
        ]
        plots.append(Plot(f"{first}-{name}", Axis(titles[name]), up, series))
    lines = [Series(labels[style], style, _by_questions(own, metric)) for style, own in enumerate(group)]
    if any(len(line.points) > 1 for line in lines):
        plots.append(Plot(f"{first}-questions", Axis("Questions in an instance", is_ordinal=True), up, lines))

    rows = [["", "Task", "Run", "Instances", up.label, "95% interval", *titles.values()]]
    for label, (run, played), score, own in zip(labels, group, scores, costs, strict=True):
        figures = [f"{len(played.rates):,}", f"{score.mean:.1f}", f"{score.low:.1f} to {score.high:.1f}"]
        rows.append([label, played.task, run.name, *figures, *(f"{fmean(own[name]):,.0f}" for name in shown)])
    about = "Tokens are means over episodes, and bars are 95% intervals over instances."
    about += "" if is_counted else " A backend counted no tokens, so all are estimated at four bytes each."
    compares_rules = len({str(own.played.settings.get("memory")) for own in group}) > 1
    return Card("Score against tokens", [own.played.task for own in group], plots, [about], rows, compares_rules)


def _labels(group: Sequence[_Member]) -> list[str]:
    """The fewest words that tell them apart."""
    tasks, runs = [own.played.task for own in group], [own.run.name for own in group]
    start = commonprefix(tasks).rfind("_") + 1  # noqa: RUF071 (where transcripts name no rule, their tasks may)
    rules = [PurePath(own.played.settings.get("memory") or "").name or own.played.task[start:] for own in group]
    for columns in ([rules], [runs], [tasks], [rules, runs], [tasks, runs]):
        if len(set(labels := list(map(", ".join, zip(*columns, strict=True))))) == len(group):
            break
    return labels


def _point(costs: Sequence[float], score: Estimate, link: str) -> Point:
    mean, half = fmean(costs), Z * standard_error(costs)
    return Point(mean, score.mean, (score.low, score.high), (max(mean - half, 0), mean + half), link)


def _estimated_costs(played: Played) -> dict[str, list[float]]:
    """For each instance, from the text of its contexts and replies."""
    peaks, totals = defaultdict(list), defaultdict(list)
    for summary, transcript in played.read():
        if summary.outcome != FAILED and (turns := transcript.turns):
            prompts = [estimate_tokens(transcript.context(n), transcript.schemas(n)) for n in range(len(turns))]
            replies = [estimate_tokens([{"content": turn.reply}]) for turn in turns]
            peaks[summary.instance].append(max(map(sum, zip(prompts, replies, strict=True))))
            totals[summary.instance].append(sum(prompts))
    return {_PEAK: list(map(fmean, peaks.values())), _INPUT: list(map(fmean, totals.values()))}


def _by_questions(member: _Member, metric: str) -> list[Point]:
    """Joined questions of several sizes have the grades n2, n4 and so on."""
    instances_of = defaultdict(list)
    for instance in member.played.rates:
        if size := re.fullmatch(r"n(\d+)", member.played.grades.get(instance, "")):
            instances_of[int(size[1])].append(instance)
    scores = {size: member.score(metric, instances_of[size]) for size in sorted(instances_of)}
    return [Point(size, score.mean, (score.low, score.high)) for size, score in scores.items()]
