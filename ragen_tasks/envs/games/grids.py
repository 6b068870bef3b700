"""What the games on a grid share."""

from collections.abc import Container, Iterable, Mapping, Sequence

Cell = tuple[int, int]  # row and column


def canonical(rows: Sequence[str]) -> tuple[str, ...]:
    """One form for a rectangular grid and all its rotations and mirror images."""
    forms, form = [], tuple(rows)
    for _ in range(4):
        form = tuple("".join(column) for column in zip(*reversed(form), strict=True))
        forms += [form, form[::-1]]
    return min(forms)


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
