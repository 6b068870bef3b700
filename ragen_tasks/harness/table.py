"""The memory benchmark's results as the `lm_eval` command prints them: a column for each rule."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from lm_eval import utils

from ragen_tasks.harness.arguments import is_command
from ragen_tasks.spec import shipped_groups

#: Groups whose tasks are named FAMILY_RULE.
BY_RULE = ("memory", "memory_easy", "memory_hotpotqa")

_stock_table = utils.make_table


def make_table(results: Mapping[str, Any], column: str = "results", *args: Any, **options: Any) -> str:
    """In place of lm-eval's, which has a line for each task and metric. Other tasks get that one."""
    groups = [group for group in BY_RULE if group in results.get("group_subtasks", ())]
    if column != "results" or not (groups and is_command()):
        return _stock_table(results, column, *args, **options)
    scores, tasks = results[column], [task for group in groups for task in shipped_groups()[group]]
    tables = [
        _by_rule(family, {task.rpartition("_")[2]: scores.get(task, {}) for task in members})
        for family, members in groupby(tasks, key=lambda task: task.rpartition("_")[0])
    ]
    if others := {name: own for name, own in scores.items() if name not in (*groups, *tasks)}:
        tables.append(_stock_table({**results, column: others}, column, *args, **options))
    return "\n".join(tables)


def _by_rule(family: str, scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Metrics that are 0 under every rule are named in one line."""
    keys = sorted({key for own in scores.values() for key in own if "," in key and "_stderr," not in key})
    values = {key.partition(",")[0]: [own.get(key) for own in scores.values()] for key in keys}
    zeros = [name for name, row in values.items() if set(row) == {0}]
    rows = [[family, *scores], *([name, *map(_figure, row)] for name, row in values.items() if name not in zeros)]
    width = max(len(row[0]) for row in rows)
    lines = [name.ljust(width) + "".join(cell.rjust(9) for cell in cells) for name, *cells in rows]
    lines += [f"0 under every rule: {', '.join(zeros)}"] if zeros else []
    return "\n".join(lines) + "\n"


def _figure(value: Any) -> str:
    if not isinstance(value, int | float):
        return "-"
    return f"{value:.3f}" if abs(value) < 100 else f"{value:.0f}"
