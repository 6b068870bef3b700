"""Reading what `lm_eval --log_samples --output_path` wrote."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from ragen_tasks.data.text import reading
from ragen_tasks.episode import Bounds, Instance, Transcript
from ragen_tasks.episode.instances import instance_hash
from ragen_tasks.errors import InputError
from ragen_tasks.migrations.runs import update_record, update_transcript
from ragen_tasks.results.played import Played
from ragen_tasks.results.spool import Spool

logger = logging.getLogger(__name__)

_STAMP = re.compile(r"_((\d{4}-\d\d-\d\d)T\d\d-\d\d-\d\d(?:\.\d+)?)\.jsonl?$")


class IncompleteSamples(InputError):
    """A samples file holds fewer instances than its run played."""

    def __init__(self, path: Path, found: int, expected: int) -> None:
        self.note = f"incomplete: {found:,} of the run's {expected:,} instances"
        super().__init__(f"{path} is {self.note}. Copy it again, or rerun lm_eval with the same --use_cache.")


class LoggedInstance(NamedTuple):
    """One instance of a samples file."""

    position: int  # in the task
    instance: Instance
    bounds: Bounds
    rollouts: list[Transcript]


class _SampleLine(BaseModel):
    """What is read of a line. `resps` repeats the transcripts."""

    doc_id: int
    doc: dict[str, Any]
    filtered_resps: list[str]
    success_floor: float | None = None
    success_ceiling: float | None = None


def results_files(path: Path) -> list[Path]:
    """Those under a folder, the one that is named, or the one that a samples file belongs to."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*.json") if _STAMP.search(file.name))
    stamp = _STAMP.search(path.name)
    return sorted(path.parent.glob(f"*_{stamp[1]}.json")) if stamp and path.exists() else []


class Results:
    """One results file, and the samples files beside it."""

    def __init__(self, path: Path) -> None:
        stamp = _STAMP.search(path.name)
        assert stamp  # `results_files` finds no others
        self.path, self.stamp, self.date = path, stamp[1], stamp[2]
        with laid_out(str(path), "a results file of lm-eval"):
            whole = json.loads(path.read_bytes())
            self.config: dict[str, Any] = dict(whole["config"])
            self.lm_eval_version = str(whole.get("lm_eval_version", "unknown"))
            self._scores: dict[str, dict[str, Any]] = dict(whole["results"])
            self._sizes = {task: int(sizes["original"]) for task, sizes in whole["n-samples"].items()}
            records = {task: (config.get("metadata") or {}).get("ragen") for task, config in whole["configs"].items()}
            # lm-eval copies --metadata into its own tasks too, so the key alone does not make a task ours.
            #: What the harness recorded of each multi-turn task.
            self.records: dict[str, dict[str, Any]] = {
                task: record for task, record in records.items() if isinstance(record, dict) and "settings" in record
            }
            for task, record in self.records.items():
                if record["format_version"] != 1:
                    raise ValueError(f"{task} has format_version {record['format_version']}; upgrade this package")
                record |= {key: dict(record[key]) for key in ("settings", "departures", "resources")}
                update_record(record)

    def arguments(self, key: str) -> dict[str, Any]:
        """`model_args` or `gen_kwargs`. lm-eval's Python interface records them as text if they came so."""
        given = self.config.get(key) or {}
        if isinstance(given, str):
            return {
                name.strip(): value for name, _, value in (pair.partition("=") for pair in given.split(",")) if name
            }
        return dict(given)

    def scores(self, task: str) -> dict[str, float]:
        named = {name.removesuffix(",none"): score for name, score in self._scores.get(task, {}).items()}
        return {name: score for name, score in named.items() if isinstance(score, int | float)}

    def samples_file(self, task: str) -> Path:
        return self.path.with_name(f"samples_{task}_{self.stamp}.jsonl")

    def samples(self, task: str) -> Iterator[LoggedInstance]:
        """Each instance in turn. After the last, it raises `IncompleteSamples` if the run played more."""
        path, settings, seen = self.samples_file(task), self.records[task]["settings"], set()
        if not path.exists():
            raise InputError(f"{path} is missing, so {task} has no episodes. Run lm_eval with --log_samples.")
        for place, line in _lines(path):
            with laid_out(place, "a sample of a multi-turn task"):
                instance = json.loads(line.doc["instance"])
                rollouts = list(map(Transcript.model_validate_json, line.filtered_resps))
                if {rollout.instance for rollout in rollouts} != {instance["id"]}:
                    raise ValueError(f"it does not hold the episodes of instance {instance['id']!r}")
            if instance["id"] in seen:
                raise InputError(f"{place} repeats instance {instance['id']!r}. Use the file as lm-eval wrote it.")
            seen.add(instance["id"])
            for transcript in rollouts:
                update_transcript(transcript, instance, str(self.arguments("model_args").get("base_url", "")))
                transcript.instance_hash = transcript.instance_hash or instance_hash(instance, settings)
            yield LoggedInstance(line.doc_id, instance, Bounds(line.success_floor, line.success_ceiling), rollouts)
        limit = self.records[task]["departures"].get("limit", {}).get("used")
        if len(seen) < (expected := limit or self._sizes.get(task, 1)):
            raise IncompleteSamples(path, len(seen), expected)

    def played(self, task: str, spool: Spool | None) -> Played:
        """A task's episodes. Of an incomplete file, those that are there, with a warning and a note."""
        played, positions = Played(task, self.records[task]["settings"], spool), {}
        try:
            for position, instance, bounds, rollouts in self.samples(task):
                key = instance["id"]
                positions[key], played.instances[key], played.bounds[key] = position, instance, bounds
                for transcript in rollouts:
                    played.add(transcript)
        except IncompleteSamples as error:
            if not positions:
                raise
            logger.warning("%s", error)
            played.notes.append(error.note)
        played.finish(sorted(positions, key=positions.__getitem__))
        return played


def _lines(path: Path) -> Iterator[tuple[str, _SampleLine]]:
    """Each with its place, but for a last line that breaks off."""
    with reading(path), path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            place = f"{path}, line {number}"
            if not (text := text.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            with laid_out(place, "a sample of a multi-turn task"):
                try:
                    line = _SampleLine.model_validate_json(text)
                except ValidationError as error:
                    if "EOF while parsing" in error.errors()[0]["msg"] and not any(map(bytes.strip, file)):
                        return
                    raise
            yield place, line


@contextmanager
def laid_out(place: str, what: str) -> Iterator[None]:
    """Turn the faults of reading a file in another layout into a message."""
    try:
        with reading(place):
            yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise InputError(f"{place} is not {what}: {cause}.") from None
