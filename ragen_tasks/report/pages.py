"""Filling templates, and writing pages without harm to other files."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from ragen_tasks.errors import InputError
from ragen_tasks.utils.atomic import replacing

MARK = "<!-- Written by ragen-tasks, which will overwrite it. -->"

_TEMPLATES = Path(__file__).parent / "templates"


def render(template: str, **values: Any) -> Iterator[str]:
    """A template's text, piece by piece."""
    return _environment().get_template(template).generate(mark=Markup(MARK), **values)


def render_page(template: str, scripts: Sequence[str], **values: Any) -> Iterator[str]:
    """A page that loads nothing. Its policy lets the browser run our script, known by its hash, and no other."""
    script = '"use strict";\n' + "\n".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in scripts)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return render(template, script=Markup(script), script_hash=script_hash, **values)


def write_pages(pages: Mapping[Path, Iterable[str]]) -> None:
    """Write all of them, or none if one would replace a file that is not ours."""
    try:
        for path in pages:
            if path.is_dir() or (path.exists() and not is_ours(path)):
                raise InputError(f"{path} exists, and is no page of ragen-tasks. Choose another place, or move it.")
        for path, pieces in pages.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path.resolve()) as draft, draft.open("wb") as file:
                file.writelines(piece.encode(errors="replace") for piece in pieces)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def is_ours(path: Path) -> bool:
    """Whether a file is empty or a page of ours, so that nothing of the user's is lost with it."""
    with path.open("rb") as file:
        start = file.read(200)
    return not start or MARK.encode() in start


def _markdown(text: object) -> str:
    """Text that stays text in a table's cell, and makes no link."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#]|:(?=\S)|(?<=www)\.", r"\\\g<0>", " ".join(str(text).split()), flags=re.I)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=select_autoescape(["html", "svg"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "md": _markdown,
        "percent": lambda share: f"{100 * share:.1f}",
        # JSON has "<" only inside strings, where its escape means the same and cannot close the script element.
        "script_data": lambda json: Markup(json.replace("<", "\\u003c")),
    }
    return environment
