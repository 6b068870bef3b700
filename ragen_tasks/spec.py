"""From a task YAML to one validated spec, the same in evaluation and in training."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from ragen_tasks.episode import Instance, Task
from ragen_tasks.episode.settings import EpisodeSettings
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.utils.yaml_files import read_yaml

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the YAMLs inside the package; a checkout holds them beside it.
TASK_CONFIGS = _PACKAGE / "task_configs" if (_PACKAGE / "task_configs").is_dir() else _PACKAGE.parent / "task_configs"

#: Keys of a task YAML that are lm-eval's and no part of the spec.
HOST_KEYS = ("class", "metadata", "tag", "task_alias")

#: Keys whose own keys are laid over those of the task that is extended. Any other value replaces the inherited one.
MERGED_KEYS = ("env", "generator")

MAX_EXTENDS = 50

Layer = tuple[Mapping[str, Any], Path | None]  # some keys, and the folder that their paths are relative to, if known


class TaskSpec(EpisodeSettings):
    """The keys that every task has. Each kind of task adds its own, and is an entry point in `ragen_tasks.kinds`."""

    #: The keys under `env` that hold paths.
    path_keys: ClassVar[tuple[str, ...]] = ()
    #: What reports call an episode that finished unsuccessfully, and the players behind the floor and the ceiling.
    loss_label: ClassVar[str] = "Lost"
    bound_labels: ClassVar[tuple[str, str]] = ("random play", "optimal play")

    format_version: Literal[1] = 1
    version: PositiveInt
    rollouts: PositiveInt
    temperature: NonNegativeFloat
    grad_norm: bool = False
    collapse: bool = False
    max_failed_share: float = Field(0.05, ge=0, lt=1)
    check_server: bool = True  # stop at a sign that a server does not keep to the task

    @classmethod
    def locate_files(cls, keys: dict[str, Any], resolve: Callable[[str | Path], Path]) -> dict[str, Any]:
        """One file's keys, with their paths made absolute."""
        env = keys.get("env", {})
        paths = {key: resolve(env[key]) for key in cls.path_keys if isinstance(env.get(key), str | Path)}
        return {**keys, "env": {**env, **paths}}

    @classmethod
    def difficulty(cls, instance: Instance) -> tuple[int, str] | None:
        """An instance's place in the order from easy to hard, and a label for reports. None where it does not show."""
        return None

    @abstractmethod
    def open(self) -> Task:
        """The playable task."""

    def open_version(self, version: int) -> Task:
        """A built-in task under the rules of one of its versions, so that entries of that version can be replayed."""
        if version != self.version:
            raise InputError(f"{self.task} has no version {version} in this release. Its version is {self.version}.")
        return self.open()

    def is_self_contained(self) -> bool:
        """Whether anyone can replay its episodes with this package, and no code or questions from elsewhere."""
        return False

    def brings_validation_set(self) -> bool:
        """Whether it names validation instances that go with a user's training file, so that none are held out."""
        return False

    def limits_in_words(self) -> list[str]:
        """Its limits on play, for a leaderboard's heading."""
        return [counted(self.max_turns, "turn")]

    def digest(self) -> str:
        """A short hash of all settings."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


def counted(count: int, unit: str) -> str:
    """Such as "1 turn" or "5 turns"."""
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"


@cache
def spec_classes() -> dict[str, EntryPoint]:
    """The entry point of each kind of task, by its name."""
    return {point.name: point for point in entry_points(group="ragen_tasks.kinds")}


def shipped_tasks() -> dict[str, Path]:
    """The YAML of each built-in task, by name."""
    return {path.stem: path for path in sorted(TASK_CONFIGS.glob("*.yaml"))}


def description_of(task: str) -> str:
    """The comment that opens a built-in task's YAML."""
    first_line = shipped_tasks()[task].read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("# ") if first_line.startswith("#") else ""


def shipped_groups() -> dict[str, list[str]]:
    """The members of each built-in group, by name."""
    return {path.stem: read_yaml(path)["task"] for path in sorted(TASK_CONFIGS.glob("groups/*.yaml"))}


def load_spec(task: str | Path, *overrides: Mapping[str, Any]) -> TaskSpec:
    """The spec of a built-in task's name or a YAML's path, with `overrides` laid over it in order."""
    path = _locate(task, Path.cwd())
    return build_spec(read_yaml(path), path, *overrides)


def load_task(task: str | Path, **settings: Any) -> Task:
    """Open a task.

    Args:
        task: A built-in task's name, or a YAML's path.
        settings: Keys of the YAML to change, such as `memory="stack"`.
    """
    return load_spec(task, settings).open()


def build_spec(config: Mapping[str, Any], path: Path | None, *overrides: Mapping[str, Any]) -> TaskSpec:
    """The spec of a YAML that is already read. `path` is None where the file is not known."""
    source = str(path or config.get("task", "task config"))
    layers = [*_layers(config, path, ()), *((override, Path.cwd()) for override in overrides)]
    kind = next((keys["kind"] for keys, _ in reversed(layers) if "kind" in keys), None)
    kinds = spec_classes()
    if kind is None and any("env_id" in keys for keys, _ in layers):
        kind = "game"
    if kind is None:
        misspelt = "".join(f" Is {key!r} meant?" for key in get_close_matches("extends", map(str, config), 1, 0.7))
        raise InputError(
            f"{source}: add `extends:` with the task to start from, or `env_id:` with a Gymnasium environment. "
            f"`ragen-tasks list` shows the tasks.{misspelt}"
        )
    if str(kind) not in kinds:
        raise InputError(f"{source}: unknown kind {kind!r}. {suggest(str(kind), kinds)}")
    if "task" not in config:  # it would run under the name of the task that it extends
        raise InputError(f"{source}: add `task:` with a name of its own.")
    spec_class: type[TaskSpec] = kinds[kind].load()

    if any(overrides):
        source += " with the given settings"
    merged: dict[str, Any] = {"kind": kind}
    for keys, folder in layers:
        own = {key: value for key, value in keys.items() if key not in MERGED_KEYS or value is not None}
        for key in MERGED_KEYS:
            if not isinstance(own.get(key, {}), Mapping):
                raise InputError(f"{source}: `{key}` must hold keys and values, not {own[key]!r}.")
        resolve = partial(_resolve, folder=folder)
        own = spec_class.locate_code(spec_class.locate_files(own, resolve), resolve)
        try:
            own = spec_class.supersede(own, merged)
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
        merged |= own | {key: {**merged.get(key, {}), **own[key]} for key in MERGED_KEYS if key in own}
    return spec_class.parse(merged, source)


def _layers(config: Mapping[str, Any], path: Path | None, children: tuple[Path | None, ...]) -> list[Layer]:
    """The keys of a config and of all that it extends, the base first."""
    if path in children:
        raise InputError(f"{path} extends itself. Point `extends:` at another task.")
    if len(children) > MAX_EXTENDS:
        raise InputError(f"{children[0]} extends a chain of over {MAX_EXTENDS} files. Merge some of them.")
    folder = path.parent if path else None
    own = {key: value for key, value in config.items() if key not in (*HOST_KEYS, "extends")}
    metadata = config.get("metadata")
    if isinstance(metadata, Mapping) and "version" in metadata:  # where stock lm-eval tasks keep it
        own["version"] = metadata["version"]
    if "extends" not in config:
        return [(own, folder)]
    try:
        base = _locate(str(config["extends"]), folder)
    except InputError as error:
        raise InputError(f"{path or config.get('task')}: extends: {error}") from None
    return [*_layers(read_yaml(base), base, (*children, path)), (own, folder)]


def _resolve(name: str | Path, folder: Path | None) -> Path:
    path = Path(name).expanduser()
    if folder is None and not path.is_absolute():
        raise InputError(
            f"{str(name)!r} is relative to a task's YAML, but lm-eval does not say where that is. Make the path "
            "absolute, or give --tasks the task's name and --include_path its folder."
        )
    return ((folder or Path()) / path).resolve()


def _locate(task: str | Path, folder: Path | None) -> Path:
    shipped = shipped_tasks()
    path = _resolve(task, folder) if Path(task).suffix else shipped.get(str(task))
    if path is None or not path.is_file():
        raise InputError(f"{str(task)!r} is neither a built-in task nor a YAML file. {suggest(str(task), shipped)}")
    return path
