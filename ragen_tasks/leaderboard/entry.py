"""An entry on disk: entry.json, and a file of episodes for each task.

This is a stored format: raise `FORMAT_VERSION` when old entries need migrating. Entries come from strangers, so reading
one is bounded in size and follows no link.
"""

import gzip
import io
import json
import shlex
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mode
from typing import IO, Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, JsonValue, NonNegativeFloat

from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings

FORMAT_VERSION = 3
ENTRY_FILE = "entry.json"

MAX_ROLLOUTS = 64
MAX_ENTRY_BYTES = 1 << 20
MAX_EPISODES_BYTES = 8192 << 20  # of one task, unpacked
MAX_EPISODE_BYTES = 4 << 20
MAX_LINES = 100_000
MAX_TURNS = 1000
GZIP_ABOVE_BYTES = 64 << 10

#: The keys of --gen_kwargs that set how a model reasons or what it reports, and leave the protocol's sampling alone.
FREE_GEN_KWARGS = (
    *("reasoning_effort", "reasoning", "thinking", "enable_thinking", "chat_template_kwargs", "verbosity"),
    *("logprobs", "top_logprobs"),
)

S = TypeVar("S", bound=Settings)


def _one_line(text: str) -> str:
    if not text.strip():
        raise ValueError("give one line of printable text")
    if hidden := next((mark for mark in text if not mark.isprintable()), None):
        raise ValueError(f"give one line of printable text, without the invisible character {hidden!a}")
    return text.strip()


Name = Annotated[str, Field(max_length=120), AfterValidator(_one_line)]
Count = Annotated[int, Field(ge=0, le=10**9)]


class StoredTurn(Settings):
    reply: str
    observation: str  # its hash
    context: str | None = None  # the hash of all that is in view after this turn
    reward: float = 0.0
    penalty: float = 0.0

    # What the backend said of the call. Replay cannot check these.
    prompt_tokens: Count | None = None
    reply_tokens: Count | None = None
    cut: bool | None = None
    entropy: Annotated[float, Field(ge=-1, le=1e12)] | None = None


class StoredEpisode(Settings):
    instance: str
    rollout: int
    prompt: str  # its hash
    turns: list[StoredTurn]
    stop_reason: StopReason
    success: bool
    uncached_input_tokens: Count | None = None  # replay cannot check it
    checksum: str  # of all the above; it shows an edit that leaves the game as it was


class Model(Settings):
    name: Name
    revision: Name | None = None
    backend: Name
    arguments: dict[str, JsonValue]  # those of --model_args, with a placeholder for each that is private


class Sampling(Settings):
    seeds: tuple[int | None, int | None, int | None, int | None]  # lm-eval's: Python, NumPy, torch and few-shot
    batch_size: Name | None = None
    gen_kwargs: dict[str, JsonValue]


class Aids(Settings):
    """The task's keys that help a model with the form of its replies. They mark its row."""

    prefill: Annotated[str, Field(max_length=500)] | None = None
    num_fewshot: int = Field(default=0, ge=0, le=64)
    examples: Literal["YOUR_EXAMPLES"] | None = None


class TaskResult(Settings):
    version: int
    digest: str
    catalogue: dict[str, JsonValue] | None = None
    rollouts: int = Field(ge=1, le=MAX_ROLLOUTS)
    temperature: NonNegativeFloat  # the protocol's, unless the backend imposed 1
    max_tokens: int
    prompt_format: Name | None = None
    imposed: dict[Name, Name] = Field({}, max_length=32)  # what became of each parameter that the server refused
    aids: Aids = Aids()
    example_tokens: Count = 0
    trained_on: bool | None = None  # None where the submitter did not say
    scores: dict[str, float]


class Entry(Settings):
    format_version: int
    name: Name
    note: Annotated[str, Field(max_length=500), AfterValidator(_one_line)] | None = None
    date: str = Field(pattern=r"^\d{4}-\d\d-\d\d$")
    model: Model
    sampling: Sampling
    software: dict[Name, Name]
    command: str
    tasks: dict[str, TaskResult] = Field(min_length=1)

    def own_command(self) -> str:
        """What `command` must be. It follows from the other fields, so an entry cannot bring another."""
        return rerun_command(self.model, self.sampling, self.tasks)


def rerun_command(model: Model, sampling: Sampling, tasks: Mapping[str, TaskResult]) -> str:
    """The command for a shell."""
    options = {
        "model": model.backend,
        "model_args": _as_arguments(model.arguments),
        "tasks": ",".join(sorted(tasks)),
        "metadata": json.dumps({"ragen": _settings(dict(sorted(tasks.items())))}),
        "gen_kwargs": _as_arguments(sampling.gen_kwargs),
        "batch_size": sampling.batch_size,
        "seed": ",".join(map(str, sampling.seeds)),
        "output_path": "results",
    }
    words = [word for option, value in options.items() if value for word in (f"--{option}", value)]
    return shlex.join(["lm_eval", *words, "--log_samples"])


def _settings(tasks: Mapping[str, TaskResult]) -> dict[str, Any]:
    settings: dict[str, Any] = {"rollouts": (usual := mode(sorted(own.rollouts for own in tasks.values())))}
    for task, own in tasks.items():
        rollouts = {} if own.rollouts == usual else {"rollouts": own.rollouts}
        if changed := rollouts | own.aids.model_dump(exclude_defaults=True):
            settings[task] = changed
    return settings


def _as_arguments(arguments: Mapping[str, Any]) -> str:
    """As key=value pairs where lm-eval would read those back the same, and else as JSON.

    They are sorted, since a tool that formats entry.json may reorder its keys.
    """

    def plain(value: Any) -> bool:
        if not isinstance(value, str):
            return isinstance(value, bool | float) or (isinstance(value, int) and value >= 0)
        word = value[:1].isalpha() and value.lower() not in ("true", "false", "none", "nan", "inf", "infinity")
        return word and not set(value) & set(",'\"()[]{} ")

    if all(map(plain, arguments.values())):
        return ",".join(f"{key}={value}" for key, value in sorted(arguments.items()))
    return json.dumps(arguments, sort_keys=True)


def entry_folders(path: Path) -> list[Path]:
    """The entry at `path`, or those in its subfolders."""
    if path.name == ENTRY_FILE or (path / ENTRY_FILE).exists():
        return [path.parent if path.name == ENTRY_FILE else path]
    folders = [inner for inner in sorted(path.glob("*")) if inner.is_dir() and not inner.name.startswith((".", "__"))]
    if not any((folder / ENTRY_FILE).exists() for folder in folders):
        raise InputError(f"{path} holds no {ENTRY_FILE}, nor does a folder in it. `ragen-tasks submit` makes one.")
    # An entry that has lost its entry.json, or lies a folder too deep, must not pass unseen.
    return [folder for folder in folders if any(folder.rglob("*.json*"))]


def read_entry(folder: Path) -> Entry:
    path = folder / ENTRY_FILE
    with _opened(path) as file:
        data = file.read(MAX_ENTRY_BYTES + 1)
    if len(data) > MAX_ENTRY_BYTES:
        raise InputError(f"{path} holds over {MAX_ENTRY_BYTES >> 20} MiB, which is the limit.")
    values = _parse(data, str(path))
    if values.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format_version {values.get('format_version')!r:.20}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ragen-agent-eval, or submit the run again."
        )
    return _validate(Entry, values, str(path))


def read_episodes(folder: Path, task: str, has_contexts: bool = True) -> Iterator[tuple[str, StoredEpisode]]:
    """Each episode of a task, with its place ("FILE, line N")."""
    paths = [path for path in (folder / f"{task}.jsonl", folder / f"{task}.jsonl.gz") if path.exists()]
    if len(paths) != 1:
        raise InputError(f"{folder} must hold either {task}.jsonl or {task}.jsonl.gz, and has {len(paths)} of them.")
    with _opened(paths[0]) as file:
        # In Latin-1 a character is a byte, and a text file knows every line ending.
        lines = iter(partial(io.TextIOWrapper(file, "latin-1").readline, MAX_EPISODE_BYTES + 1), "")
        for place, line in _within_limits((line.encode("latin-1") for line in lines), str(paths[0])):
            if line.strip():
                values = _parse(line.strip(), place)
                if isinstance(values.get("turns"), list) and len(values["turns"]) > MAX_TURNS:
                    raise InputError(f"{place} has over {MAX_TURNS:,} turns, the limit for an episode.")
                episode = _validate(StoredEpisode, values, place)
                if has_contexts and any(turn.context is None for turn in episode.turns):
                    raise InputError(f"{place} lacks the hash of a context. Use it as `ragen-tasks submit` wrote it.")
                yield place, episode


def write_episodes(draft: Path, task: str, episodes: Iterable[StoredEpisode]) -> None:
    """Write a task's episodes as they come. The same episodes always give the same bytes."""
    packed = draft / f"{task}.jsonl.gz"
    lines = (episode.model_dump_json(exclude_defaults=True).encode() + b"\n" for episode in episodes)
    with gzip.GzipFile(packed, "wb", compresslevel=6, mtime=0) as file:
        size = sum(file.write(line) for _, line in _within_limits(lines, f"The entry's {task}.jsonl"))
    if size <= GZIP_ABOVE_BYTES:
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()


def _within_limits(lines: Iterable[bytes], file: str) -> Iterator[tuple[str, bytes]]:
    size = 0
    for number, line in enumerate(lines, start=1):
        place, size = f"{file}, line {number}", size + len(line)
        if len(line) > MAX_EPISODE_BYTES:
            raise InputError(f"{place} has over {MAX_EPISODE_BYTES >> 20} MiB, the limit for an episode.")
        if size > MAX_EPISODES_BYTES:
            raise InputError(f"{file} holds over {MAX_EPISODES_BYTES >> 20:,} MiB, the limit for a task.")
        if number > MAX_LINES:
            raise InputError(f"{file} has over {MAX_LINES:,} lines, the limit for a task.")
        yield place, line


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.is_symlink() or not path.is_file():
        raise InputError(f"{path} is missing, or is a link or otherwise no plain file.")
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy it again.") from None


def _parse(data: bytes, place: str) -> dict[str, Any]:
    try:
        values = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise InputError(f"{place} is not UTF-8 text. Use the file as `ragen-tasks submit` wrote it.") from None
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) and "\n" not in error.doc else error
        raise InputError(f"{place} is not valid JSON ({cause}). Use it as `ragen-tasks submit` wrote it.") from None
    if not isinstance(values, dict):
        raise InputError(f"{place} holds a {type(values).__name__}, not an object.")
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reader would see one value of a repeated key, and replay another."""
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("a key is repeated")
    return values


def _validate(model: type[S], values: Mapping[str, Any], place: str) -> S:
    try:
        return model.parse(values, place)
    except InputError as error:  # it quotes the values
        raise InputError(str(error)[: len(place) + 500]) from None
