"""Fixed validation instances, and streams of new ones that keep clear of them.

All sets in data/ but `sokoban_hard` are RAGEN's (Wang et al., 2025; MIT).
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ragen_tasks.data.text import read_jsonl
from ragen_tasks.errors import InputError

Rows = list[str]

#: The reference numbers its validation instances, and its training instances, from these.
FIRST_VALIDATION_SEED, FIRST_TRAIN_SEED = 123, 10_000
VALIDATION_SIZE = 256
MAX_MISSES = 2000

_DATA = Path(__file__).parent / "data"


def shipped_sets(game: str) -> list[str]:
    """The names of a game's sets."""
    return sorted(path.stem for path in _DATA.glob(f"{game}_*.jsonl"))


@cache
def shipped_instances(name: str) -> tuple[dict[str, Any], ...]:
    """The rows of one set."""
    return tuple(row for _, row in read_jsonl(_DATA / f"{name}.jsonl"))


def fresh_grids(
    generate: Callable[[int], Rows | None], seeds: Iterable[int], form: Callable[[Rows], Hashable], taken: set[Hashable]
) -> Iterator[tuple[int, Rows]]:
    """Each seed with its grid, but for seeds that give none, a repeated one, or one whose `form` is taken."""
    seen: set[tuple[str, ...]] = set()
    misses = 0
    for seed in seeds:
        rows = generate(seed)
        if rows is not None and tuple(rows) not in seen and form(rows) not in taken:
            seen.add(tuple(rows))
            misses = 0
            yield seed, rows
        elif (misses := misses + 1) == MAX_MISSES:
            raise InputError(
                f"generator: after {len(seen)} instances, {MAX_MISSES} tries in a row gave no new one. "
                "Raise generator.size, loosen its other keys, or lower train_size."
            )
