"""The benchmark's fixed instances, from RAGEN (Wang et al., 2025; MIT)."""

from functools import cache
from pathlib import Path
from typing import Any

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.files import read_jsonl


@cache
def shipped_instances(name: str) -> tuple[dict[str, Any], ...]:
    """The rows of one of the sets in data/."""
    sets = {path.stem: path for path in (Path(__file__).parent / "data").glob("*.jsonl")}
    if name not in sets:
        raise InputError(f"instances: there is no set {name!r}. {suggest(name, sets)}")
    return tuple(row for _, row in read_jsonl(sets[name]))
