"""The arguments of `simple_evaluate` that lm-eval tells neither a task nor a model."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from types import FrameType
from typing import Any

from ragen_tasks.utils.seeds import derive_seed


def call_seed(fewshot_seed: int | None) -> int | None:
    """What the seeds of a run's calls derive from.

    `random_seed` counts unless it is the default, or `--seed N` made both the same. So caches of such runs stay valid.
    """
    random_seed = argument("random_seed")
    return fewshot_seed if random_seed in (0, None, fewshot_seed) else derive_seed(fewshot_seed, random_seed)


def output_folder() -> Path | None:
    """Where lm-eval will save its results."""
    tracker = argument("evaluation_tracker")
    if not getattr(tracker, "output_path", None):
        return None
    path = Path(tracker.output_path)
    return path.parent if path.suffix == ".json" else path / str(tracker.general_config_tracker.model_name_sanitized)


def samples_folder() -> Path | None:
    """Where lm-eval will save the transcripts."""
    return output_folder() if argument("log_samples") else None


def is_command() -> bool:
    """Whether this is the `lm_eval` command, as against a program that calls the library."""
    return any(frame.f_globals.get("__name__") == "lm_eval._cli.run" for frame in _frames())


def output_fault() -> str | None:
    """Why lm-eval could not save its results. It would find that out after the last call, and exit with 0."""
    if (folder := output_folder()) is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b".")
    except OSError as error:
        return f"--output_path: cannot write to {folder}: {error.strerror}. Give another folder."
    return None


def argument(name: str) -> Any:
    """From the call in progress, since there is no extension point for it. None under a bare `evaluate`."""
    for frame in _frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("lm_eval.evaluator", "simple_evaluate"):
            return frame.f_locals.get(name)
    return None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
