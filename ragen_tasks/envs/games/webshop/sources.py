"""From settings to the files of a shop."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from ragen_tasks.envs.games.webshop.download import DATA_VARIABLE, download, how_to_get
from ragen_tasks.envs.games.webshop.goals import GoalKind
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings, Trait, key

MINI = Path(__file__).parent / "mini"

_SMALL = ("items_shuffle_1000.json", "items_ins_v2_1000.json")
_FULL = ("items_shuffle.json", "items_ins_v2.json")
_HUMAN = "items_human_ins.json"


class ShopSettings(Settings):
    """The keys under a task's `env`, and the arguments of the environment."""

    data_dir: Path | None = key("The folder of the catalogue", Trait.PATH, Trait.UNRANKED, default=None)
    #: `auto` is `small`, but in a folder that has only the full catalogue. `mini` is `auto`, in the made-up folder.
    catalogue: Literal["auto", "small", "full", "mini"] = "auto"
    goals: GoalKind = "templated"


class Sources(NamedTuple):
    listings: Path
    annotations: Path
    human: Path | None = None


def locate(settings: ShopSettings) -> Sources:
    """The files, in the first of these that is given: `data_dir`, the environment variable, the mirrors."""
    human = (_HUMAN,) if settings.goals == "human" else ()
    if settings.data_dir or settings.catalogue == "mini":
        folder, setting = settings.data_dir or MINI, "data_dir"
    elif os.environ.get(DATA_VARIABLE):
        folder, setting = Path(os.environ[DATA_VARIABLE]), DATA_VARIABLE
    elif settings.catalogue == "full":
        raise InputError(f"WebShop's full catalogue is not downloaded for you. {how_to_get(_FULL + human)}")
    else:
        return Sources(*download(_SMALL + human))

    files = _files(folder.expanduser(), setting)
    only_full = _FULL[0] in files and _SMALL[0] not in files
    full = settings.catalogue == "full" or (only_full and settings.catalogue != "small")
    names = (_FULL if full else _SMALL) + human
    if missing := [name for name in names if name not in files]:
        raise InputError(f"{setting}: {folder} has no {' and no '.join(missing)}. {how_to_get(missing)}")
    return Sources(*(files[name].resolve() for name in names))


def _files(folder: Path, setting: str) -> dict[str, Path]:
    """By name in lower case. RAGEN's copy of WebShop keeps the small files in small/."""
    try:
        files = {path.name.lower(): path for path in sorted(folder.iterdir())}
        inner = files["small"].iterdir() if "small" in files and files["small"].is_dir() else ()
        return {path.name.lower(): path for path in inner} | files
    except OSError as error:
        raise InputError(
            f"{setting}: cannot list {folder}: {error.strerror}. Give the folder of {_SMALL[0]}."
        ) from None
