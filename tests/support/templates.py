"""Real models' chat templates, read from the installed `trl` package."""

from importlib.util import find_spec
from pathlib import Path


def template_named(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
