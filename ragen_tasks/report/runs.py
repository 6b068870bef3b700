"""What a report can show: lm-eval's output, entries, and a training run's transcripts."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from ragen_tasks.data.text import read_jsonl
from ragen_tasks.episode import Transcript
from ragen_tasks.episode.rollout import preview
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.leaderboard.entry import ENTRY_FILE, entry_folders
from ragen_tasks.leaderboard.protocol import OpenProtocol, Protocol, eligible_spec
from ragen_tasks.leaderboard.verify import Verified, verify
from ragen_tasks.migrations.runs import update_transcript
from ragen_tasks.results.lm_eval_output import Results, laid_out, results_files
from ragen_tasks.results.marks import record_notes
from ragen_tasks.results.played import Credit, Played
from ragen_tasks.results.privacy import public_model_name
from ragen_tasks.results.spool import Spool
from ragen_tasks.results.steps import Step, read_steps
from ragen_tasks.spec import shipped_groups
from ragen_tasks.utils.seeds import short_hash

logger = logging.getLogger(__name__)

_STAGE = re.compile(r"(validation|train)_(\d+)\.jsonl")


class Stage(NamedTuple):
    """A point in a training run."""

    run: str
    split: str
    step: int


class SavedRun(NamedTuple):
    """One evaluation, one entry, or one step of a training run."""

    name: str
    about: str
    tasks: dict[str, Played]
    stage: Stage | None = None
    steps: Sequence[Step] = ()  # of the whole training run

    def address(self, task: str) -> str:
        """Where a report shows it."""
        return "#" + urlencode({"task": task, "a": self.name})

    @property
    def is_training_batch(self) -> bool:
        """Whether its instances are training ones, whose ids may be those of other validation instances."""
        return self.stage is not None and self.stage.split == "train"


def read_runs(paths: list[Path], with_transcripts: bool = True, needs_episodes: bool = True) -> list[SavedRun]:
    """The runs at each path, under names that differ. Their transcripts go to a temporary file.

    Without `needs_episodes`, a training run that has only logged its steps is a run with no tasks.
    """
    open_protocol, spool = cache(Protocol), Spool() if with_transcripts else None
    found: list[tuple[Path, SavedRun]] = []
    for place, path in {path.resolve(): path for path in paths}.items():
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        trainings = {run.stage.run if run.stage else run.name for _, run in found if run.stage or run.steps}
        own = _entries(path, open_protocol, spool) + _evaluations(path, spool)
        own += _stages(path, trainings, open_protocol, spool)
        if not any(run.tasks or not needs_episodes for run in own):
            raise InputError(
                f"{path} holds no episodes. Give the --output_path of `lm_eval --log_samples` on a multi-turn task, "
                "an entry, or a training run's folder."
            )
        found += [(place, run) for run in own]

    # Checkpoints' folders, and so their runs, often have the same name.
    places = Counter(name for name, _ in {(run.name, place.name) for place, run in found})
    runs: list[SavedRun] = []
    for place, run in found:
        name = f"{run.name} ({place.name})" if places[run.name] > 1 else run.name
        runs.append(run._replace(name=_unused(name, {other.name for other in runs})))
    return runs


def entry_run(verified: Verified) -> SavedRun:
    """An entry that was verified with a spool."""
    entry = verified.entry
    return SavedRun(entry.name, f"{entry.model.name} on {entry.model.backend}, {entry.date}; replayed", verified.tasks)


def _unused(name: str, taken: set[str]) -> str:
    return next(new for new in (name, *(f"{name} ({n})" for n in range(2, len(taken) + 2))) if new not in taken)


def _entries(path: Path, open_protocol: OpenProtocol, spool: Spool | None) -> list[SavedRun]:
    if not (path.name == ENTRY_FILE or (path / ENTRY_FILE).exists() or any(path.glob(f"*/{ENTRY_FILE}"))):
        return []
    return [entry_run(verify(folder, open_protocol, spool)) for folder in entry_folders(path)]


def _evaluations(path: Path, spool: Spool | None) -> list[SavedRun]:
    runs, files = [], results_files(path)
    for results in map(Results, files):
        if len(files) > 1 and not any(results.samples_file(task).exists() for task in results.records):
            logger.warning("%s is left out: it has no samples of a multi-turn task.", results.path)
            continue
        named = [task for task in results.records if results.samples_file(task) == path]
        tasks = {task: results.played(task, spool) for task in named or results.records}
        for task, played in tasks.items():
            played.notes += _notes(results, task)
        name = public_model_name(results.arguments("model_args"), results.path)
        started = f"{results.date} {results.stamp[11:16].replace('-', ':')}"
        if tasks:
            runs.append(SavedRun(name or _last_part(results), f"lm-eval, {started}", tasks))
    return runs


def _last_part(results: Results) -> str:
    """A name for a model in a folder, without the rest of its path."""
    arguments = results.arguments("model_args")
    return Path(str(arguments.get("peft") or arguments.get("pretrained") or arguments.get("model") or "model")).name


def _notes(results: Results, task: str) -> list[str]:
    """Values are shown only if they are numbers, since a report is passed around and text may be private."""
    record, notes = results.records[task], []
    for setting, change in record["departures"].items():
        used = change.get("used")
        if setting.partition(".")[0] not in ("rollouts", "server_context", "imposed"):  # these are shown anyway
            notes.append(f"{setting} {used}" if isinstance(used, int | float) else f"{setting} changed")
    return notes + record_notes(record)


def _stages(path: Path, taken: set[str], open_protocol: OpenProtocol, spool: Spool | None) -> list[SavedRun]:
    if path.is_file():
        is_transcripts = path.suffix == ".jsonl" and not path.name.startswith("samples_")
        folder, files = path.parent, [path] if is_transcripts else []
    else:
        folder = path / "transcripts" if (path / "transcripts").is_dir() else path
        files = [file for file in folder.iterdir() if _STAGE.fullmatch(file.name)]
    folder = folder.resolve()
    home = folder.parent if folder.name == "transcripts" else folder
    name, steps = _unused(home.name, taken), read_steps(home) if path.is_dir() else []

    runs = []
    for file in files:
        tasks = _transcripts(file, spool)
        if numbered := _STAGE.fullmatch(file.name):
            stage = Stage(name, numbered[1], int(numbered[2]))
            run = SavedRun(f"{name}, {stage.split} at step {stage.step}", "training transcripts", tasks, stage, steps)
        else:
            run = SavedRun(file.stem, "transcripts", tasks)
        for played in tasks.values():
            _add_bounds(played, open_protocol)
        runs += [run] if tasks else []
    if steps and not runs:
        return [SavedRun(name, "training metrics", {}, steps=steps)]
    return sorted(runs, key=lambda run: run.stage or ())


def _transcripts(path: Path, spool: Spool | None) -> dict[str, Played]:
    tasks: dict[str, Played] = {}
    for place, row in read_jsonl(path):
        with laid_out(place, "a transcript"):
            transcript = Transcript.model_validate(row)
            credit = Credit.model_validate(row["training"]) if row.get("training") else None
        update_transcript(transcript, {})
        if (name := transcript.task) not in tasks:
            tasks[name] = Played(name, {"kind": getattr(eligible_spec(name), "kind", None)}, spool)
        tasks[name].add(transcript, credit)
    for played in tasks.values():
        played.finish()
    return tasks


def _add_bounds(played: Played, open_protocol: OpenProtocol) -> None:
    """Transcripts record no settings. A built-in task's bounds hold if it gives the same prompts, which state its
    limits and show its instances."""
    if not (spec := eligible_spec(played.task)) or spec.needs_catalogue():
        return
    protocol = open_protocol(played.task)
    for instance, [first, *_] in played.groups.items():
        if instance not in protocol.instances:
            return
        prompt = preview(protocol.task.episode(protocol.instances[instance], first.rollout)).prompt
        if first.prompt_hash not in (short_hash(prompt), None):
            return
    played.instances, played.bounds = protocol.instances, protocol.bounds


def final_runs(runs: Sequence[SavedRun]) -> list[SavedRun]:
    """A training run counts by its last validation, or else by its last batch."""
    last = {run.stage.run: run for run in runs if run.stage}  # they come sorted by split and step
    return [run for run in runs if not run.stage or last[run.stage.run] is run]


def with_tasks(runs: list[SavedRun], names: Sequence[str]) -> list[SavedRun]:
    """The runs with only these tasks and the members of these groups, in that order. No names stand for all."""
    if not names:
        return runs
    known = {task for run in runs for task in run.tasks}
    members = {name: shipped_groups().get(name, [name]) for name in names}
    if unknown := [name for name in names if known.isdisjoint(members[name])]:
        raise InputError(f"--tasks: no run has {unknown[0]!r}. {suggest(unknown[0], known)}")
    wanted = [task for name in names for task in members[name]]
    narrowed = [run._replace(tasks={task: run.tasks[task] for task in wanted if task in run.tasks}) for run in runs]
    return [run for run in narrowed if run.tasks]
