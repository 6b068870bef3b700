"""What episodes share: a catalogue with its index and goals. It is built once, into a store that every process maps.

    stores-v1/<hash of the sources' paths>/<hash of their sizes and times>/

A store appears complete, by a rename. Its manifest lists the size of each file, so a damaged one is built again.
"""

import itertools
import json
import shutil
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from ragen_tasks.data.cache import cache_folder, file_stamp, writing_in
from ragen_tasks.envs.games.webshop.catalogue import Catalogue, map_array, write_catalogue
from ragen_tasks.envs.games.webshop.goals import Goals, GoalWriter, HumanGoals, TemplatedGoals
from ragen_tasks.envs.games.webshop.records import read_products
from ragen_tasks.envs.games.webshop.search import IndexWriter, SearchIndex
from ragen_tasks.envs.games.webshop.sources import Sources
from ragen_tasks.errors import InputError
from ragen_tasks.utils.atomic import replacing
from ragen_tasks.utils.seeds import short_hash

MAX_PRACTICE_GOALS = 100_000
#: Raise it when what is stored changes: the files, the cleaning of products, the terms or the draws.
FORMAT_VERSION = 1

_MANIFEST = "manifest.json"


class Shop:
    """Products, prices, search and goals. Nothing in it changes, and a pickle holds only the paths of its sources."""

    def __init__(self, sources: Sources, store: Path, unranked: int = 0) -> None:
        self.sources, self._unranked = sources, unranked
        self.catalogue, self.index = Catalogue(store), SearchIndex(store, unranked)
        #: What each product costs. For one that lists a range, this is a seeded draw, which no page shows.
        self.prices = map_array(store / "prices.npy")
        self.goals: Goals = (
            HumanGoals(sources.human, self.catalogue, self.prices)
            if sources.human
            else TemplatedGoals(store, self.catalogue)
        )
        if not len(self.goals):
            raise InputError(
                f"{sources.human or sources.annotations} has no instruction for a product of {sources.listings}. "
                "Add some, with their `instruction_attributes`."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return open_shop, (self.sources, self._unranked)

    @cached_property
    def practice_goals(self) -> list[int]:
        """The numbers of goals that share no product with RAGEN's validation goals."""
        held_out = self.goals.rows(list(self.goals.numbers("ragen").values()))
        return list(itertools.islice(self.goals.apart_from(held_out), MAX_PRACTICE_GOALS))

    def identity(self) -> dict[str, Any]:
        """Equal for two shops that play the same."""
        human = {"instructions_sha256": self.goals.sha256} if isinstance(self.goals, HumanGoals) else {}
        return {"products": len(self.catalogue), "goals": len(self.goals), "sha256": self.catalogue.sha256, **human}


def open_shop(sources: Sources, unranked: int = 0) -> Shop:
    """The shop of these files. Its store is built if need be. `unranked` is as for `SearchIndex`."""
    store = ensure_store(sources.listings, sources.annotations)
    return _shop(sources, store, file_stamp(sources.human) if sources.human else None, unranked)


@lru_cache(maxsize=8)
def _shop(sources: Sources, store: Path, _human_stamp: str | None, unranked: int) -> Shop:
    return Shop(sources, store, unranked)


def ensure_store(listings: Path, annotations: Path) -> Path:
    """The folder of the store for these files as they are now."""
    home = cache_folder("webshop") / f"stores-v{FORMAT_VERSION}" / short_hash([str(listings), str(annotations)])
    folder = home / short_hash([file_stamp(listings), file_stamp(annotations)])
    if not _is_complete(folder):
        with writing_in(home):
            if not _is_complete(folder):
                for stale in home.glob("*/"):  # of earlier contents, or of a killed build; readers keep mapped files
                    shutil.rmtree(stale, ignore_errors=True)
                with replacing(folder) as draft:
                    _build(draft, listings, annotations)
    return folder


def _build(folder: Path, listings: Path, annotations: Path) -> None:
    folder.mkdir()
    index, goals = IndexWriter(), GoalWriter(listings)
    for product in write_catalogue(folder, read_products(listings, annotations)):
        index.add(product)
        goals.add(product)
    goals.write(folder)
    index.write(folder)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    manifest = {"format_version": FORMAT_VERSION, "sources": [str(listings), str(annotations)], "sizes": sizes}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))


def _is_complete(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        sizes_hold = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        return manifest["format_version"] == FORMAT_VERSION and sizes_hold
    except (OSError, ValueError, LookupError, TypeError):
        return False
