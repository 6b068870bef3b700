"""What the games on a grid share, and where their instances come from: a shipped set, or a generator.

All sets in data/ but `sokoban_hard` are RAGEN's (Wang et al., 2025; MIT).
"""

import itertools
from abc import abstractmethod
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import PositiveInt, model_validator
from tqdm import tqdm

from ragen_tasks.data.text import read_jsonl
from ragen_tasks.envs.games.gym import GameSpec
from ragen_tasks.envs.games.task import FIRST_TRAIN_SEED, FIRST_VALIDATION_SEED, VALIDATION_SIZE, TabularTask
from ragen_tasks.episode import Instance, Split
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.settings.keys import Settings, Trait, key

Cell = tuple[int, int]  # row and column
Grid = list[str]  # its rows

GENERATED = "generated"
MAX_SIDE = 100
MAX_MISSES = 2000

_DATA = Path(__file__).parent / "data"


def reachable(starts: Iterable[Cell], passable: Container[Cell]) -> set[Cell]:
    """The cells that steps up, down, left and right lead to, the starts included."""
    seen = set(starts)
    queue = list(seen)
    for r, c in queue:
        for cell in ((r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1)):
            if cell in passable and cell not in seen:
                seen.add(cell)
                queue.append(cell)
    return seen


def with_coordinates(grid: str, places: Mapping[str, Iterable[Cell]]) -> str:
    """A drawn grid, followed by a line for each kind of thing on it."""
    lines = [f"{name}: {', '.join(map(str, sorted(cells))) or 'none'}" for name, cells in places.items()]
    return "\n".join([grid, "Positions as (row, column), counted from 0:", *lines])


def shipped_sets(game: str) -> list[str]:
    """The names of a game's sets."""
    return sorted(path.stem for path in _DATA.glob(f"{game}_*.jsonl"))


@cache
def shipped_instances(name: str) -> tuple[dict[str, Any], ...]:
    """The rows of one set."""
    return tuple(row for _, row in read_jsonl(_DATA / f"{name}.jsonl"))


class GridGenerator(Settings):
    """The keys under `generator`, and the grids that they give."""

    #: What the names of its shipped sets start with, and the key of an instance that holds its grid.
    game: ClassVar[str]
    grid_key: ClassVar[str]

    @abstractmethod
    def generate(self, seed: int) -> Grid | None:
        """The seed's grid, if it gives a playable one."""

    @staticmethod
    def form(rows: Grid) -> Hashable:
        """One form for a rectangular grid and all its rotations and mirror images."""
        forms, form = [], tuple(rows)
        for _ in range(4):
            form = tuple("".join(column) for column in zip(*reversed(form), strict=True))
            forms += [form, form[::-1]]
        return min(forms)

    def instances(self, first_seed: int, avoid: Iterable[Instance] = ()) -> Iterator[Instance]:
        """One for each seed, unless its grid is repeated, or has the form of a shipped one or of one to avoid."""
        taken = _shipped_forms(type(self)) | {self.form(instance[self.grid_key]) for instance in avoid}
        seen: set[tuple[str, ...]] = set()
        misses = 0
        for seed in itertools.count(first_seed):
            rows = self.generate(seed)
            if rows is not None and tuple(rows) not in seen and self.form(rows) not in taken:
                seen.add(tuple(rows))
                misses = 0
                yield {"id": str(seed), "seed": seed, self.grid_key: rows}
            elif (misses := misses + 1) == MAX_MISSES:
                raise InputError(
                    f"generator: after {len(seen)} instances, {MAX_MISSES} tries in a row gave no new one. "
                    "Raise generator.size, loosen its other keys, or lower train_size."
                )


@cache
def _shipped_forms(kind: type[GridGenerator]) -> set[Hashable]:
    return {kind.form(row[kind.grid_key]) for name in shipped_sets(kind.game) for row in shipped_instances(name)}


class GridSpec(GameSpec):
    """The keys of a game on a grid."""

    instances: str = key(f"A built-in validation set, or `{GENERATED}` for {VALIDATION_SIZE} from the generator")
    generator: GridGenerator = key("Makes the training instances, by the keys below", Trait.UNRANKED)
    train_size: PositiveInt = key("How many training instances there are", Trait.UNRANKED, default=4096)

    @model_validator(mode="after")
    def _name_a_set(self) -> "GridSpec":
        choices = [*shipped_sets(self.kind), GENERATED]
        if self.instances not in choices:
            raise ValueError(f"instances: there is no set {self.instances!r}. {suggest(self.instances, choices)}")
        return self


G = TypeVar("G", bound=GridSpec)


class GridTask(TabularTask[G]):
    """No training instance has the form of a validation instance."""

    def instances(self, split: Split) -> list[Instance]:
        if split == "train":
            validation = self.instances("validation")
            first_seed = max(FIRST_TRAIN_SEED, *(instance["seed"] + 1 for instance in validation))
            return self._generated(first_seed, self.spec.train_size, avoid=validation)
        if self.spec.instances == GENERATED:
            return self._generated(FIRST_VALIDATION_SEED, VALIDATION_SIZE, avoid=[])
        return [{"id": str(row["seed"]), **row} for row in shipped_instances(self.spec.instances)]

    def _generated(self, first_seed: int, count: int, avoid: list[Instance]) -> list[Instance]:
        instances = itertools.islice(self.spec.generator.instances(first_seed, avoid), count)
        return list(tqdm(instances, f"{self.spec.task}: generating", count, delay=5, leave=False))
