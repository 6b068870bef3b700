"""Writing a file or a folder completely or not at all, and saying why the system refuses."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ragen_tasks.errors import InputError


@contextmanager
def os_errors_as(problem: str, fix: str = "") -> Iterator[None]:
    """Turn the system's refusal into an `InputError` of the form "PROBLEM: the system's reason. FIX"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{problem}: {error.strerror or error}. {fix}".rstrip()) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path at which to write a file or make a folder, which takes the place of `path` if no error is raised.

    A kill leaves `path` as it was. Only one process may write to `path` at a time.
    """
    draft = path.with_name(f"{path.name}.part")
    shutil.rmtree(draft, ignore_errors=True)  # the folder of a writer that was killed
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()


def check_unused(out: Path) -> None:
    """Refuse an `--out` that is a file, or a folder with something in it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use. Give --out a new folder.")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A draft whose files become those of `out` if no error is raised. Its parent is scratch space.

    An `out` that exists is filled and not replaced: it may be a mounted volume, or the shell's own folder.
    """
    out = out.resolve()
    check_unused(out)
    home = out if out.exists() else out.parent
    with os_errors_as(f"Cannot write {out}", "Give --out another folder."):
        home.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=home, prefix=f".{out.name}.")
    with scratch:
        (draft := Path(scratch.name, "draft")).mkdir()
        yield draft
        if home == out:
            for path in list(draft.iterdir()):
                path.rename(out / path.name)
        else:
            draft.replace(out)
