"""An instance as users' code gets it, and as runs are paired by it."""

import copy
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from ragen_tasks.data.tables import column_key
from ragen_tasks.utils.seeds import short_hash


class Columns(dict[str, Any]):
    """A file's row, whose columns answer to their names in any letter case and with any separator.

    >>> row = Columns({"max error": 2})
    >>> row["Max_Error"], row.get("MaxError"), "min error" in row
    (2, 2, False)
    """

    def __missing__(self, name: str) -> Any:
        for own, value in self.items():
            if column_key(own) == column_key(str(name)):
                return value
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return column_key(str(name)) in map(column_key, self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)


def users_copy(instance: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that the user's code may change, with its `row` as `Columns`."""
    own = copy.deepcopy(dict(instance))
    return {**own, "row": Columns(own["row"])} if isinstance(own.get("row"), dict) else own


def instance_hash(instance: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Equal for one problem under any task's name, memory rule, prompt or limits. Transcripts store it.

    A question is the same whatever it is searched in. A seed means something only together with its game, whose file
    is known by its name and folder, so that a project can move.
    """
    content: Any = instance
    if "question" in instance and "answers" in instance:
        content = instance["question"], instance["answers"]
    elif instance.keys() <= {"id", "seed", "options"}:
        content = instance, str(settings.get("env_id")).split("/")[-2:], settings.get("env")
    return short_hash(to_jsonable_python([settings.get("kind"), content], fallback=str))
