"""Writing an `--out` folder whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ragen_tasks.errors import InputError


def check_unused(out: Path) -> None:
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
    try:
        home.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=home, prefix=f".{out.name}.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another folder.") from None
    with scratch:
        (draft := Path(scratch.name, "draft")).mkdir()
        yield draft
        if home == out:
            for path in list(draft.iterdir()):
                path.rename(out / path.name)
        else:
            draft.replace(out)
