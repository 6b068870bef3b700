"""Writing a folder whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ragen_tasks.errors import InputError
from ragen_tasks.files import is_in_use


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A draft that becomes `out` if no error is raised. Its parent is scratch space."""
    out = out.resolve()
    if is_in_use(out):
        raise InputError(f"{out} is in use. Give --out a new folder.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    with scratch:
        (draft := Path(scratch.name, "draft")).mkdir()
        yield draft
        draft.replace(out)
