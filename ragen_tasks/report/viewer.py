"""The report: scores for the page to draw, and episodes for it to unpack when they are opened."""

import base64
import gzip
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, count
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ragen_tasks.episode import Bounds
from ragen_tasks.report.costs import cost_cards
from ragen_tasks.report.curves import training_cards
from ragen_tasks.report.episodes import episode_data
from ragen_tasks.report.pages import MARK, render_page
from ragen_tasks.report.plots import Card
from ragen_tasks.report.runs import SavedRun
from ragen_tasks.results.outcomes import FAILED, MEANINGS, SOLVED, difficulty
from ragen_tasks.results.played import Played
from ragen_tasks.results.stats import paired_difference

BLOCK_EPISODES, BLOCK_BYTES = 128, 1 << 20  # the most that are packed together

_SCRIPTS = [
    *("dom.js", "bar.js", "scenes.js", "context.js", "player.js"),
    *("address.js", "scores.js", "episodes.js", "report.js"),
]


def cards_of(runs: Sequence[SavedRun]) -> list[Card]:
    """All the plots of these runs."""
    return [*training_cards(runs), *cost_cards(runs)]


def svg_files(cards: Sequence[Card], folder: Path) -> dict[Path, list[str]]:
    """Each plot once, under a name that stays in the folder."""
    files: dict[Path, list[str]] = {}
    for name, text in dict.fromkeys((plot.name, plot.svg()) for card in cards for plot in card.plots):
        stem = re.sub(r"[^\w-]+", "_", name)[-100:]
        paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.svg" for number in count(1))
        files[next(path for path in paths if path not in files)] = [MARK, "\n", text]
    return files


def render_report(runs: Sequence[SavedRun], cards: Sequence[Card], home: str | None = None) -> Iterator[str]:
    """The page, piece by piece. `home` is the address of a leaderboard to link back to."""
    names = dict.fromkeys(task for run in runs for task in run.tasks)
    by_task = {name: [run for run in runs if name in run.tasks] for name in names}
    tasks = [
        {"name": name, "runs": [_summary(run, run.tasks[name]) for run in own], "pairs": _pairs(own, name)}
        for name, own in by_task.items()
    ]
    blocks = (
        {"run": f"{t},{r}", "first": first, "data": data}
        for t, (name, own) in enumerate(by_task.items())
        for r, run in enumerate(own)
        for first, data in _blocks(run.tasks[name])
    )
    titles = list(dict.fromkeys(run.stage.run if run.stage else run.name for run in runs))
    title = " and ".join(titles) if len(titles) < 3 else f"{titles[0]} and {len(titles) - 1} more"
    data = {"tasks": tasks, "meanings": MEANINGS, "solved": SOLVED, "failed": FAILED}
    text = to_json(data, inf_nan_mode="null").decode()
    scripts, parts = ["plots.js", *(_SCRIPTS if tasks else ())], {"data": text, "blocks": blocks, "cards": cards}
    yield from render_page("report.html", scripts, title=title, home=home, has_episodes=bool(tasks), **parts)


def _blocks(played: Played) -> Iterator[tuple[int, str]]:
    """Gzipped lists of episodes, each with the place of its first."""
    block: list[bytes] = []
    for done, (summary, transcript) in enumerate(played.read(), start=1):
        block.append(to_json(episode_data(transcript, summary.credit), inf_nan_mode="null"))
        if len(block) == BLOCK_EPISODES or sum(map(len, block)) > BLOCK_BYTES or done == len(played.episodes):
            packed = gzip.compress(b"[%b]" % b",".join(block), 6, mtime=0)
            yield done - len(block), base64.b64encode(packed).decode()
            block = []


def _summary(run: SavedRun, played: Played) -> dict[str, Any]:
    """What the page needs at once."""
    by_level = defaultdict(list)
    for key in played.groups:
        known = played.instances.get(key, {}), played.grades.get(key), played.bounds.get(key)
        if level := difficulty(*known, played.spec_class):
            by_level[level].append(key)
    levels = [(label, instances) for (_, label), instances in sorted(by_level.items())] if len(by_level) > 1 else []
    words = {word: number for number, word in enumerate(dict.fromkeys(one.outcome for one in played.episodes))}
    return {
        "name": run.name,
        "about": run.about,
        "stage": run.stage and run.stage._asdict(),
        "boundLabels": dict(zip(Bounds._fields, played.spec_class.bound_labels, strict=True)),
        "notes": played.notes,
        **_scores(played, list(played.groups)),
        "metrics": played.scores(),
        "levels": [{"label": label, **_scores(played, instances)} for label, instances in levels],
        "levelOf": [[instance, label] for label, instances in levels for instance in instances],
        "outcomes": list(words),
        "shares": played.outcome_shares(),
        "failuresLose": played.failures_lose,
        "episodes": [
            [
                one.instance,
                one.rollout,
                words[one.outcome],
                one.turns,
                round(one.score, 4),
                one.credit and one.credit.kept,
            ]
            for one in played.episodes
        ],
    }


def _scores(played: Played, instances: list[str]) -> dict[str, Any]:
    success = played.success(instances)
    return {
        "instances": sum(instance in played.rates for instance in instances),
        "success": success and success._asdict(),
        "floor": played.mean("success_floor", instances),
        "ceiling": played.mean("success_ceiling", instances),
    }


def _pairs(runs: Sequence[SavedRun], task: str) -> dict[str, Any]:
    """The difference between each two runs, by their places. A training batch has instances of its own, so has none."""
    compared = [(i, run.tasks[task]) for i, run in enumerate(runs) if not run.is_training_batch]
    pairs = {}
    for (i, first), (j, second) in combinations(compared, 2):
        if difference := paired_difference(first.shared_rates(second), second.rates):
            pairs[f"{i},{j}"] = difference._asdict() | {
                "separable": difference.separable,
                "unlike": first.other_prompts(second),
                "onlyIds": sorted(first.groups.keys() & second.groups.keys() - first.shared_with(second)),
            }
    return pairs
