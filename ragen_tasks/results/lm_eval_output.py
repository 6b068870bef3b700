"""Reading what `lm_eval --log_samples --output_path` wrote."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ragen_tasks.episode import Bounds, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.results.played import Played
from ragen_tasks.utils.files import read_jsonl, reading
from ragen_tasks.utils.secrets import hide, secrets_in

_STAMP = re.compile(r"_((\d{4}-\d\d-\d\d)T\d\d-\d\d-\d\d(?:\.\d+)?)\.jsonl?$")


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

    @cached_property
    def _secrets(self) -> list[str]:
        return secrets_in(str(self.arguments("model_args").get("base_url", "")))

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

    def played(self, task: str) -> Played:
        path = self.samples_file(task)
        if not path.exists():
            raise InputError(f"{path} is missing, so {task} has no episodes. Run lm_eval with --log_samples.")
        played, rows = Played(task, self.records[task]["settings"].get("kind"), []), []
        for place, row in read_jsonl(path):
            with laid_out(place, "a sample of a multi-turn task"):
                instance = json.loads(row["doc"]["instance"])
                played.instances[instance["id"]] = instance
                played.bounds[instance["id"]] = Bounds(row.get("success_floor"), row.get("success_ceiling"))
                rows.append((int(row["doc_id"]), list(map(Transcript.model_validate_json, row["filtered_resps"]))))
        played.transcripts = [one for _, rollouts in sorted(rows, key=lambda row: row[0]) for one in rollouts]
        for transcript in played.transcripts:  # release 0.1.0 left the keys of addresses in these
            transcript.failure = transcript.failure and hide(transcript.failure, self._secrets)
        if not played.transcripts:
            raise InputError(f"{path} holds no episodes. Copy it again.")
        return played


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
