"""What shoppers ask for: WebShop's goals in its order, and the prices that they are held to."""

import hashlib
import json
import math
import random
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from ragen_tasks.envs.games.task import FIRST_VALIDATION_SEED, VALIDATION_SIZE
from ragen_tasks.envs.games.webshop.catalogue import Catalogue, map_array
from ragen_tasks.envs.games.webshop.records import Product, read_human_instructions
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings

NO_CAP = 1_000_000.0
MAX_GOALS = 100_000_000

GoalKind = Literal["templated", "human"]
GoalSet = Literal["ragen", "test", "dev"]
Numbers = list[int] | np.ndarray

#: Where each set lies in its shuffle of the goals, and the seed of its first goal.
_SETS: dict[GoalSet, tuple[slice, int]] = {
    "ragen": (slice(500 + FIRST_VALIDATION_SEED, 500 + FIRST_VALIDATION_SEED + VALIDATION_SIZE), FIRST_VALIDATION_SEED),
    "test": (slice(0, 500), 0),
    "dev": (slice(500, 1500), 500),
}
#: How many goals there must be for RAGEN's set to be whole.
RAGEN_NEEDS = _SETS["ragen"][0].stop


class Goal(Settings):
    asin: str
    instruction: str
    attributes: list[str] = Field(min_length=1)
    options: dict[str, str] | list[str]  # by name in a templated goal; bare values in a human one
    price_upper: float


class Goals(ABC):
    """Numbered goals, and the two shuffles that pick sets of them."""

    def __init__(self, order: np.ndarray, ragen: np.ndarray) -> None:
        self._order, self._ragen = order, ragen

    def __len__(self) -> int:
        return len(self._order)

    @abstractmethod
    def goal(self, number: int) -> Goal: ...

    @abstractmethod
    def rows(self, numbers: Numbers) -> np.ndarray:
        """The catalogue rows of these goals' products."""

    def numbers(self, name: GoalSet) -> dict[int, int]:
        """By seed, as many of a set's goals as there are."""
        part, first_seed = _SETS[name]
        return dict(enumerate((self._ragen if name == "ragen" else self._order[part]).tolist(), first_seed))

    def apart_from(self, held_out: np.ndarray) -> Iterator[int]:
        """The goals whose products are in other rows. It goes from the end, where WebShop's training goals are."""
        for end in range(len(self), 0, -4096):
            some = self._order[max(end - 4096, 0) : end][::-1]
            yield from some[~np.isin(self.rows(some), held_out)].tolist()


def _shuffles(count: int) -> tuple[np.ndarray, np.ndarray]:
    """All goals in WebShop's order, and those that RAGEN's second shuffle picks from that order."""
    order, places = array("i", range(count)), array("i", range(count))
    random.Random(233).shuffle(order)
    random.Random(42).shuffle(places)
    return np.asarray(order), np.asarray(order)[np.asarray(places)[_SETS["ragen"][0]]]


def _draw_cap(price: float, rng: random.Random) -> float:
    first = int(price // 10) * 10 + 10
    above = range(first, 1000, 10)[:4]
    return float(max(rng.sample(above, 2))) if len(above) >= 2 else NO_CAP


def _with_cap(text: str, cap: float) -> str:
    return text if cap == NO_CAP else f"{text}, and price lower than {cap:.2f} dollars"


class GoalWriter:
    """Draws prices and caps, and counts goals. A goal is never stored: its number says which options it has."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._rng = random.Random(0)
        self._rng.getrandbits(32)  # with this, the draws are those of the reference after `random.seed(0)`
        self._prices, self._ends = array("d"), array("q", [0])
        self._with_instruction = array("q")

    def add(self, product: Product) -> None:
        if product.instruction:
            self._with_instruction.append(len(self._prices))
        self._prices.append(self._rng.uniform(*product.prices) if len(product.prices) > 1 else product.prices[0])
        total = self._ends[-1] + (math.prod(map(len, product.options.values())) if product.instruction else 0)
        if total > MAX_GOALS:
            raise InputError(
                f"{self._source}: with {product.asin} there are over {MAX_GOALS:,} goals, one for each combination of "
                "a product's options. Remove some options or instructions."
            )
        self._ends.append(total)

    def write(self, folder: Path) -> None:
        caps = np.full(len(self._prices), NO_CAP)
        for row in self._with_instruction:
            caps[row] = _draw_cap(self._prices[row], self._rng)
        order, ragen = _shuffles(self._ends[-1])
        arrays = {"prices": self._prices, "caps": caps, "ends": self._ends, "order": order, "ragen": ragen}
        for name, values in arrays.items():
            np.save(folder / f"{name}.npy", np.asarray(values))


class TemplatedGoals(Goals):
    """One for each combination of a product's option values. Names are sorted, and the last varies fastest."""

    def __init__(self, folder: Path, catalogue: Catalogue) -> None:
        super().__init__(map_array(folder / "order.npy"), map_array(folder / "ragen.npy"))
        self._catalogue = catalogue
        self._caps, self._ends = map_array(folder / "caps.npy"), map_array(folder / "ends.npy")

    def rows(self, numbers: Numbers) -> np.ndarray:
        return self._ends.searchsorted(np.asarray(numbers, np.int64), side="right") - 1

    def goal(self, number: int) -> Goal:
        [row] = self.rows([number]).tolist()
        product, cap = self._catalogue.product(row), float(self._caps[row])
        rest, options = number - int(self._ends[row]), dict[str, str]()
        for name, values in sorted(product.options.items(), reverse=True):
            rest, at = divmod(rest, len(values))
            options = {name: values[at], **options}
        wanted = ", and ".join(f"{name}: {value}" for name, value in options.items())
        return Goal(
            asin=product.asin,
            instruction=_with_cap(f"{product.instruction} with {wanted}" if wanted else f"{product.instruction}", cap),
            attributes=product.instruction_attributes,
            options=options,
            price_upper=cap,
        )


class HumanGoals(Goals):
    """The instructions that are about this catalogue and ask for an attribute, in the order of their products."""

    def __init__(self, path: Path, catalogue: Catalogue, prices: np.ndarray) -> None:
        found = [(catalogue.row(asin), asin, wish) for asin, wish in read_human_instructions(path)]
        usable = [(row, asin, wish) for row, asin, wish in found if row is not None and wish.instruction_attributes]
        usable.sort(key=lambda entry: entry[0])
        rng, self._goals = random.Random(0), []
        for row, asin, wish in usable:
            cap = _draw_cap(prices[row], rng)
            goal = Goal(
                asin=asin,
                instruction=_with_cap(wish.instruction.strip("."), cap),
                attributes=wish.instruction_attributes,
                options=wish.instruction_options,
                price_upper=cap,
            )
            self._goals.append(goal)
        self._rows = np.array([row for row, _, _ in usable], np.int64)
        self.sha256 = hashlib.sha256(json.dumps([dict(goal) for goal in self._goals]).encode()).hexdigest()
        super().__init__(*_shuffles(len(usable)))

    def rows(self, numbers: Numbers) -> np.ndarray:
        return self._rows[np.asarray(numbers, np.int64)]

    def goal(self, number: int) -> Goal:
        return self._goals[number]
