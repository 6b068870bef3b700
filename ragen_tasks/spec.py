"""From a task YAML to one validated spec, the same in evaluation and in training."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ragen_tasks.data.yaml_files import read_yaml
from ragen_tasks.episode import Task
from ragen_tasks.episode.parts import check_parts
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.settings.keys import Trait, key
from ragen_tasks.settings.layers import laid_over, located
from ragen_tasks.settings.spec import TaskSpec

__all__ = ["TaskSpec", "Trait", "key", "load_spec", "load_task"]

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the YAMLs inside the package; a checkout holds them beside it.
TASK_CONFIGS = _PACKAGE / "task_configs" if (_PACKAGE / "task_configs").is_dir() else _PACKAGE.parent / "task_configs"

#: Keys of a task YAML that are lm-eval's and no part of the spec.
HOST_KEYS = ("class", "metadata", "tag", "task_alias")

MAX_EXTENDS = 50

Layer = tuple[Mapping[str, Any], Path | None]  # some keys, and the folder that their paths are relative to, if known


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
        misspelt = "".join(f" Is {name!r} meant?" for name in get_close_matches("extends", map(str, config), 1, 0.7))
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
    merged: dict[str, Any] = {"kind": kind, **({"env": {}} if "env" in spec_class.model_fields else {})}
    try:
        for keys, folder in layers:
            merged = laid_over(spec_class, merged, located(spec_class, keys, partial(_resolve, folder=folder)))
        spec = spec_class.parse({**merged, "memory": spec_class.memory_of(merged)})
        check_parts(spec)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    return spec


def _layers(config: Mapping[str, Any], path: Path | None, children: tuple[Path | None, ...]) -> list[Layer]:
    """The keys of a config and of all that it extends, the base first."""
    if path in children:
        raise InputError(f"{path} extends itself. Point `extends:` at another task.")
    if len(children) > MAX_EXTENDS:
        raise InputError(f"{children[0]} extends a chain of over {MAX_EXTENDS} files. Merge some of them.")
    folder = path.parent if path else None
    own = {name: value for name, value in config.items() if name not in (*HOST_KEYS, "extends")}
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
