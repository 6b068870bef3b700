"""Where the instances of a game on a grid come from: a shipped set, or its generator."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TypeVar

from pydantic import PositiveInt, model_validator
from tqdm import tqdm

from ragen_tasks.envs.games.instances import (
    FIRST_TRAIN_SEED,
    FIRST_VALIDATION_SEED,
    VALIDATION_SIZE,
    Rows,
    shipped_instances,
    shipped_sets,
)
from ragen_tasks.envs.games.spec import GameSpec
from ragen_tasks.envs.games.tabular_task import TabularTask
from ragen_tasks.episode import Instance, Split
from ragen_tasks.errors import suggest
from ragen_tasks.settings.keys import Trait, key

GENERATED = "generated"


class GridSpec(GameSpec):
    instances: str  # the validation set
    train_size: PositiveInt = key("How many training instances there are", Trait.UNRANKED, default=4096)

    @model_validator(mode="after")
    def _name_a_set(self) -> "GridSpec":
        choices = [*shipped_sets(self.kind), GENERATED]
        if self.instances not in choices:
            raise ValueError(f"instances: there is no set {self.instances!r}. {suggest(self.instances, choices)}")
        return self


G = TypeVar("G", bound=GridSpec)


class GridTask(TabularTask[G]):
    #: The key of an instance that holds its rows.
    grid_key: str

    @abstractmethod
    def _generate(self, first_seed: int, avoid: Iterable[Rows]) -> Iterator[tuple[int, Rows]]:
        """Seeds and grids, none of them like a shipped one or one to avoid."""

    def instances(self, split: Split) -> list[Instance]:
        if split == "train":
            validation = self.instances("validation")
            first_seed = max(FIRST_TRAIN_SEED, *(instance["seed"] + 1 for instance in validation))
            return self._generated(first_seed, self.spec.train_size, avoid=validation)
        if self.spec.instances == GENERATED:
            return self._generated(FIRST_VALIDATION_SEED, VALIDATION_SIZE, avoid=[])
        return [{"id": str(row["seed"]), **row} for row in shipped_instances(self.spec.instances)]

    def _generated(self, first_seed: int, count: int, avoid: list[Instance]) -> list[Instance]:
        grids = itertools.islice(self._generate(first_seed, (instance[self.grid_key] for instance in avoid)), count)
        shown = tqdm(grids, f"{self.spec.task}: generating", count, delay=5, leave=False)
        return [{"id": str(seed), "seed": seed, self.grid_key: rows} for seed, rows in shown]
