"""What the episodes of a process share."""

import itertools
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from ragen_tasks.data.cache import file_stamp
from ragen_tasks.envs.games.webshop.arrays import map_array
from ragen_tasks.envs.games.webshop.catalogue import Catalogue
from ragen_tasks.envs.games.webshop.goals import Goals, HumanGoals, TemplatedGoals
from ragen_tasks.envs.games.webshop.search import Index
from ragen_tasks.envs.games.webshop.sources import Sources
from ragen_tasks.envs.games.webshop.store import ensure_store
from ragen_tasks.errors import InputError

MAX_PRACTICE_GOALS = 100_000


class Shop:
    """Products, prices, search and goals. Nothing in it changes, and a pickle holds only the paths of its sources."""

    def __init__(self, sources: Sources, store: Path, unranked: int = 0) -> None:
        self.sources, self._unranked = sources, unranked
        self.catalogue, self.index = Catalogue(store), Index(store, unranked)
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
    """The shop of these files. Its store is built if need be. `unranked` is as for `Index`."""
    store = ensure_store(sources.listings, sources.annotations)
    return _shop(sources, store, file_stamp(sources.human) if sources.human else None, unranked)


@lru_cache(maxsize=8)
def _shop(sources: Sources, store: Path, _human_stamp: str | None, unranked: int) -> Shop:
    return Shop(sources, store, unranked)
