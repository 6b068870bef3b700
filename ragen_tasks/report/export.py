"""Episodes or turns as CSV or Parquet, one row each."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ragen_tasks.episode import Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.report.runs import SavedRun
from ragen_tasks.results.outcomes import FAILED
from ragen_tasks.results.played import EpisodeSummary, Played
from ragen_tasks.utils.atomic import os_errors_as, replacing

Unit = Literal["episodes", "turns"]
ExportRow = dict[str, Any]
ColumnTypes = Mapping[str, type]

MAX_CELL_CHARS = 32_000  # Excel spills a longer cell into the next rows, where its rest could start a formula
_ROW_GROUP_CHARS = 16 << 20

_KEYS = {"run": str, "split": str, "step": int, "task": str, "instance": str, "rollout": int}
_OF_EPISODES = {
    **{"outcome": str, "stop_reason": str, "success": bool, "return": float, "turns": int, "answer": str},
    **{"input_tokens": int, "uncached_input_tokens": int, "output_tokens": int},
    **{"kept_in_training": bool, "failure": str, "prompt": str},
}
_TURN_FIELDS = {
    **{"reply": str, "well_formed": bool, "invalid_actions": int, "observation": str, "reward": float},
    **{"penalty": float, "popped": int, "popped_result": bool},
    **{"prompt_tokens": int, "reply_tokens": int, "cut": bool},
}
_OF_TURNS = {"turn": int, "actions": str, **_TURN_FIELDS, "advantage": float}


def check_destination(path: Path, unit: Unit) -> None:
    """Refuse a file that cannot be written as a table, or that exists."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--{unit}: {path} must end in .csv or .parquet.")
    if path.exists():
        raise InputError(f"--{unit}: {path} exists. Give another name, or remove it.")


def export(runs: Sequence[SavedRun], unit: Unit, path: Path) -> str:
    """Write the file, and say what it holds."""
    tasks = [(run, played) for run in runs for played in run.tasks.values()]
    figures = {name for _, played in tasks for name in _figure_columns(played, unit)}
    columns = {**_KEYS, **(_OF_EPISODES if unit == "episodes" else _OF_TURNS), **dict.fromkeys(sorted(figures), float)}
    rows = (row for run, played in tasks for row in _rows(run, played, unit))
    with os_errors_as(f"--{unit}: cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            remark = (_write_csv if path.suffix.lower() == ".csv" else _write_parquet)(draft, columns, rows)
    count = sum(1 if unit == "episodes" else one.turns for _, played in tasks for one in played.episodes)
    return f"Wrote {path}: {count:,} {unit}.{remark}"


def _figure_columns(played: Played, unit: Unit) -> list[str]:
    if unit == "episodes":
        return [f"metrics.{name}" for name in played.metric_names]
    return [f"process_rewards.{name}" for name in played.process_reward_names]


def _rows(run: SavedRun, played: Played, unit: Unit) -> Iterator[ExportRow]:
    rows_of = _episode_rows if unit == "episodes" else _turn_rows
    source = run.stage._asdict() if run.stage else {"run": run.name}
    for summary, transcript in played.read():
        keys = {**source, "task": played.task, "instance": summary.instance, "rollout": summary.rollout}
        yield from (keys | row for row in rows_of(summary, transcript))


def _episode_rows(summary: EpisodeSummary, transcript: Transcript) -> Iterator[ExportRow]:
    row = {
        **transcript.model_dump(
            mode="json", include={"stop_reason", "answer", "failure", "prompt", "uncached_input_tokens"}
        ),
        "outcome": summary.outcome,
        "turns": summary.turns,
        "input_tokens": _total([turn.prompt_tokens for turn in transcript.turns]),
        "output_tokens": _total([turn.reply_tokens for turn in transcript.turns]),
        "kept_in_training": summary.credit and summary.credit.kept,
    }
    if summary.outcome != FAILED:  # else they stay empty, so that a column's mean leaves them out as the scores do
        row |= {"success": transcript.success, "return": transcript.score}
        row |= {f"metrics.{name}": value for name, value in transcript.metrics.items()}
    yield row


def _turn_rows(summary: EpisodeSummary, transcript: Transcript) -> Iterator[ExportRow]:
    advantages = dict(enumerate(summary.credit.advantages if summary.credit else ()))
    for place, turn in enumerate(transcript.turns):
        yield {
            "turn": place + 1,
            "actions": " || ".join(turn.actions),
            **turn.model_dump(include=set(_TURN_FIELDS)),
            "advantage": advantages.get(place),
            **{f"process_rewards.{name}": value for name, value in turn.process_rewards.items()},
        }


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _write_csv(path: Path, columns: ColumnTypes, rows: Iterable[ExportRow]) -> str:
    """Excel needs the byte-order mark to read UTF-8."""
    truncated = 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        for row in rows:
            texts = {name: _as_text(value) for name, value in row.items() if isinstance(value, str)}
            truncated += sum(len(row[name]) > MAX_CELL_CHARS for name in texts)
            writer.writerow(texts.get(name, row.get(name)) for name in columns)
    limit = f" {truncated:,} cells are truncated at {MAX_CELL_CHARS:,} characters; Parquet keeps them complete."
    return limit if truncated else ""


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe comes first."""
    cell = text[:MAX_CELL_CHARS].replace("\0", "\N{REPLACEMENT CHARACTER}")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_parquet(path: Path, columns: ColumnTypes, rows: Iterable[ExportRow]) -> str:
    import pyarrow as pa  # it is slow to import, and only this command needs it
    import pyarrow.parquet as pq

    types = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    schema = pa.schema([(name, types[kind]) for name, kind in columns.items()])
    with pq.ParquetWriter(path, schema) as writer:
        group, size = [], 0
        for row in rows:
            group.append(row)
            size += sum(len(value) if isinstance(value, str) else 64 for value in row.values())
            if size > _ROW_GROUP_CHARS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, size = [], 0
        writer.write_table(pa.Table.from_pylist(group, schema))
    return ""
