"""Telling whole checkpoints from half-written ones, and keeping our own state in them.

verl marks its latest checkpoint in a file that a kill can leave empty, and may delete the one before it too early.
Here a checkpoint counts once it holds `STATE`, which is written last, at once, and lists every other file's size.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ragen_tasks.errors import InputError
from ragen_tasks.migrations.training import with_current_identity
from ragen_tasks.utils.atomic import replacing
from verl_ext.config.view import RunConfig
from verl_ext.trainer.checkpoints.identity import RunIdentity
from verl_ext.trainer.monitoring.health import Health
from verl_ext.trainer.monitoring.reporter import RunTokens

STATE = "verl_ext.json"
_DRAFT = f"{STATE}.part"  # marks a folder as ours until `replacing` writes it and renames it
VALIDATION = "verl_ext_validation.json"  # verl validates a step after it has saved it
TRACKER = "latest_checkpointed_iteration.txt"  # verl's

logger = logging.getLogger(__name__)


class CheckpointState(BaseModel):
    """A stored format: raise `format_version` when old files need migrating."""

    format_version: Literal[1] = 1
    step: int
    saved_at: float
    run: RunIdentity
    dtype: str  # of the actor's arithmetic
    lora_adapter_path: str | None
    kl_coefficient: float | None  # an adaptive one changes, and verl does not keep it
    health: Health
    tokens: RunTokens = RunTokens()
    files: dict[str, int]  # sizes in bytes


class Validation(BaseModel):
    """A stored format: how a checkpoint did."""

    format_version: Literal[1] = 1
    scores: list[float]  # compared in their order


def begin(folder: Path) -> None:
    """Mark `folder` as ours and half-written. What an earlier attempt left there goes, unless it is complete."""
    if is_complete(folder):
        raise InputError(f"{folder} is a complete checkpoint, and is not overwritten. Set trainer.experiment_name.")
    (folder / STATE).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DRAFT).touch()


def file_sizes(folder: Path) -> dict[str, int]:
    """What verl has written to `folder`, for `CheckpointState.files`."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith(STATE)]
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def commit(folder: Path, state: CheckpointState) -> None:
    """Make `folder` count."""
    try:
        with replacing(folder / STATE) as draft:
            draft.write_text(state.model_dump_json(indent=1), encoding="utf-8")
    except OSError:
        (folder / _DRAFT).touch()
        raise


def record_validation(folder: Path, scores: list[float]) -> None:
    """Keep the scores of a step with its checkpoint, if it has one."""
    if (folder / STATE).exists():
        with replacing(folder / VALIDATION) as draft:
            draft.write_text(Validation(scores=scores).model_dump_json(), encoding="utf-8")


def best(folders: Sequence[Path]) -> Path | None:
    """The validated one with the highest scores, and of equals the last."""
    files = [folder / VALIDATION for folder in reversed(folders) if (folder / VALIDATION).is_file()]
    scores = {file.parent: Validation.model_validate_json(file.read_bytes()).scores for file in files}
    return max(scores, key=scores.__getitem__, default=None)


class IncompleteCheckpoint(InputError):
    """A checkpoint lacks files."""


def read_state(folder: Path, needed: tuple[str, ...] = ("",)) -> CheckpointState:
    """The state of a checkpoint in which the files that start with one of `needed` are whole."""
    try:
        state = CheckpointState.model_validate_json((folder / STATE).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise IncompleteCheckpoint(
            f"{folder} has no {STATE}: it is half-written, or no checkpoint of a `+ext=` run."
        ) from None
    except (ValidationError, UnicodeDecodeError) as error:
        raise InputError(f"{folder / STATE} is damaged, or from a later release: {error}") from None
    state.run.settings = state.run.settings and with_current_identity(state.run.settings)
    for name, size in state.files.items():
        if name.startswith(needed) and not ((folder / name).is_file() and _intact(folder / name, size)):
            raise IncompleteCheckpoint(f"{folder} is incomplete: {name} is missing or cut short.")
    return state


def is_complete(folder: Path) -> bool:
    """Whether it holds a model that `export` could read."""
    try:
        return bool(read_state(folder, ("actor/model_",)))
    except IncompleteCheckpoint:
        return False


def _intact(path: Path, size: int) -> bool:
    return path.suffix != ".pt" or path.stat().st_size == size  # people edit the configs beside the weights


def latest(root: Path, needed: tuple[str, ...] = ("",)) -> Path | None:
    """The checkpoint that verl's marker names, if it is whole; otherwise the whole one that was saved last."""
    marked = (root / TRACKER).read_text(encoding="utf-8-sig").strip() if (root / TRACKER).is_file() else None
    committed = list(reversed(states(root)))
    for folder in sorted(committed, key=lambda folder: folder.name != f"global_step_{marked}"):
        try:
            read_state(folder, needed)
        except IncompleteCheckpoint as error:
            logger.warning("%s It is passed over.", error)
        else:
            return folder
    if committed or (marked and not (root / f"global_step_{marked}" / _DRAFT).exists()):
        raise InputError(
            f"{root} has checkpoints, but none is a whole one of a `+ext=` run. Restore one, or name "
            "another folder (in training, by trainer.experiment_name)."
        )
    return None


def resume_point(config: RunConfig, run: RunIdentity) -> Path | None:
    """The checkpoint to go on from, as `trainer.resume_mode` asks."""
    trainer = config.trainer
    if trainer.resume_mode == "disable":
        return None
    named = trainer.resume_mode == "resume_path"
    if named and "global_step_" not in Path(trainer.resume_from_path or "").name:
        raise InputError("trainer.resume_mode=resume_path needs a global_step_N folder in trainer.resume_from_path.")
    folder = Path(trainer.resume_from_path) if named else latest(Path(trainer.default_local_dir))
    if folder is None:
        return None
    changes = run.changes(read_state(folder).run)
    if named:  # then other settings are meant, and the model may have moved
        changes = {key: text for key, text in changes.items() if key in ("lora_rank", "ranks", "critic")}
    if changes:
        on_purpose = (
            f"To go on from it on purpose, add trainer.resume_mode=resume_path trainer.resume_from_path={folder}"
        )
        raise InputError(
            f"{folder} is from another run, which had\n"
            + "".join(f"  {text}\n" for text in changes.values())
            + "For a new run, set trainer.experiment_name (or trainer.default_local_dir, if you gave that). "
            + ("It can start from the model that `verl-ext export` gives." if named else on_purpose)
        )
    return folder.absolute()


def states(root: Path) -> dict[Path, CheckpointState]:
    """Of each checkpoint that was completed, in the order of saving."""
    found = {path.parent: read_state(path.parent, needed=()) for path in root.glob(f"global_step_*/{STATE}")}
    return dict(sorted(found.items(), key=lambda item: item[1].saved_at))


def _is_of(run: RunIdentity, state: CheckpointState) -> bool:
    return state.run.settings is not None and not run.changes(state.run)


def prune(root: Path, run: RunIdentity, role: str, keep: int | None) -> None:
    """Remove a role's files from all but the best and the last `keep` checkpoints of `run`. Other runs' stay."""
    holders = [folder for folder, state in states(root).items() if _is_of(run, state) and (folder / role).is_dir()]
    if not keep or len(holders) <= keep:
        return
    kept = best(holders)
    for folder in holders[:-keep]:
        if folder != kept:
            shutil.rmtree(folder / role)
