"""The report: scores for the page to draw, and episodes for it to unpack when they are opened."""

import base64
import gzip
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from pydantic_core import to_json

from ragen_tasks.episode import Bounds, Transcript, Turn
from ragen_tasks.episode.formats.parsing import END_THINK, THINK, parse_reply
from ragen_tasks.report.pages import render_page
from ragen_tasks.report.runs import Run
from ragen_tasks.results.outcomes import difficulty, outcome, spec_class_of
from ragen_tasks.results.played import Played
from ragen_tasks.results.stats import paired_difference

BLOCK = 128  # episodes that are packed together

# The transcripts of release 0.1.0 list no tools. Those that count pops had these.
_TOOLS_IN_FIRST_RELEASE = ["plan", "think", "search", "backtrack", "summary", "conclusion"]


def render_report(runs: Sequence[Run], home: str | None = None) -> str:
    """`home` is the address of a leaderboard to link back to."""
    blocks: list[str] = []
    tasks = []
    for name in dict.fromkeys(task for run in runs for task in run.tasks):
        own = [(run, run.tasks[name]) for run in runs if name in run.tasks]
        summaries = [_summary(run, played, blocks) for run, played in own]
        tasks.append({"name": name, "runs": summaries, "pairs": _pairs(own)})
    names = list(dict.fromkeys(run.stage.run if run.stage else run.name for run in runs))
    title = " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"
    data = to_json({"tasks": tasks, "block": BLOCK}, inf_nan_mode="null").decode()
    scripts = ["dom.js", "charts.js", "scenes.js", "player.js", "report.js"]
    return render_page("report.html", scripts, title=title, home=home, data=data, blocks=blocks)


def _summary(run: Run, played: Played, blocks: list[str]) -> dict[str, Any]:
    """What the page needs at once. The episodes themselves are appended to `blocks`."""
    spec_class, first_block = spec_class_of(played), len(blocks)
    episodes = [transcript for group in played.groups.values() for transcript in group]
    for first in range(0, len(episodes), BLOCK):
        packed = to_json([_episode(one, played) for one in episodes[first : first + BLOCK]], inf_nan_mode="null")
        blocks.append(base64.b64encode(gzip.compress(packed, 6, mtime=0)).decode())

    by_level = defaultdict(list)
    for instance in played.groups:
        if level := difficulty(played, instance, spec_class):
            by_level[level].append(instance)
    levels = [(label, instances) for (_, label), instances in sorted(by_level.items())] if len(by_level) > 1 else []
    level_of = {instance: label for label, instances in levels for instance in instances}
    outcomes = [outcome(one, spec_class) for one in episodes]
    words = {word: number for number, word in enumerate(dict.fromkeys(outcomes))}
    return {
        "name": run.name,
        "about": run.about,
        "stage": run.stage and run.stage._asdict(),
        "boundLabels": dict(zip(Bounds._fields, spec_class.bound_labels, strict=True)),
        "notes": played.notes,
        **_scores(played, list(played.groups)),
        "metrics": played.scores(),
        "levels": [{"label": label, **_scores(played, instances)} for label, instances in levels],
        "levelOf": level_of,
        "outcomes": list(words),
        "firstBlock": first_block,
        "episodes": [
            [one.instance, one.rollout, words[word], len(one.turns), round(one.score, 4)]
            for one, word in zip(episodes, outcomes, strict=True)
        ],
    }


def _scores(played: Played, instances: list[str]) -> dict[str, Any]:
    success = played.success(instances)
    return {
        "instances": len(instances),
        "success": success and success._asdict(),
        "floor": played.mean("success_floor", instances),
        "ceiling": played.mean("success_ceiling", instances),
    }


def _pairs(runs: Sequence[tuple[Run, Played]]) -> dict[str, Any]:
    """The difference between each two runs, by their places. Training batches are left out: they are many, and each
    has instances of its own."""
    compared = [(i, played) for i, (run, played) in enumerate(runs) if not run.stage or run.stage.split != "train"]
    pairs = {}
    for (i, first), (j, second) in combinations(compared, 2):
        if difference := paired_difference(first.rates, second.rates):
            shared = first.rates.keys() & second.rates.keys()
            unlike = sum(first.groups[key][0].prompt != second.groups[key][0].prompt for key in shared)
            pairs[f"{i},{j}"] = {**difference._asdict(), "separable": difference.separable, "unlike": unlike}
    return pairs


def _episode(transcript: Transcript, played: Played) -> dict[str, Any]:
    counts_pops = "pops" in transcript.metrics
    tools = transcript.tools or (_TOOLS_IN_FIRST_RELEASE if counts_pops else [])
    return {
        **transcript.model_dump(include={"system", "prompt", "metrics", "failure"}),
        "stack": counts_pops or any(turn.dropped for turn in transcript.turns),
        "answers": played.instances.get(transcript.instance, {}).get("answers"),
        "turns": [{**turn.model_dump(exclude={"kept", "calls"}), **_parts(turn, tools)} for turn in transcript.turns],
    }


def _parts(turn: Turn, tools: Sequence[str]) -> dict[str, str | None]:
    """A reply as its episode read it: the reasoning, the body of the action, and what was ignored after that.

    `tool` names the action, unless it is a list of a game's moves.
    """
    names = [call.name for call in turn.calls] or tools
    tool = next((action for action in turn.actions if action in names), None)
    tags = ["answer", *(re.escape(name) for name in tools if name != "think")]
    parsed = parse_reply(turn.reply, [tool] if tool == "think" else tags, any_case="conclusion" in tools)
    block = parsed.thought if tool == "think" else parsed.block
    if block is None and not turn.well_formed:
        return {}
    if block is None:  # a format without tags
        reasoning, _, body = turn.reply.rpartition(END_THINK)
        return {"tool": tool, "reasoning": reasoning.strip().removeprefix(THINK), "body": body.strip()}
    reasoning = turn.reply[: block.start].strip()
    if reasoning.endswith(END_THINK):
        reasoning = reasoning.removeprefix(THINK).removesuffix(END_THINK).strip()
    return {"tool": tool, "reasoning": reasoning, "body": block.body, "ignored": turn.reply[block.end :].strip()}
