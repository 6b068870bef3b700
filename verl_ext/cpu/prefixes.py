"""Which slot of the key-value store belongs to which token, so that equal prefixes are computed once."""

from collections.abc import Sequence

import numpy as np

_ROOT = -1


class Trail:
    """One context's way from the root. Its slots are safe from eviction while it is open."""

    def __init__(self, max_length: int) -> None:
        self.room = np.empty(max_length, dtype=np.int32)
        self.length = 0

    @property
    def slots(self) -> np.ndarray:
        return self.room[: self.length]


class PrefixTree:
    """A trie with one slot a node. After [5, 6, 7], the context [5, 6, 8] needs one new slot.

    A later turn, a context after a pop and a group's other rollouts are all just contexts that start alike. When slots
    run out, those unused for longest go. Whole paths are dated, so a parent never goes before its child.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._edges: list[tuple[int, int]] = []  # the inverse, for every slot handed out so far
        self._free: list[int] = []
        self._last_used = np.zeros(capacity, dtype=np.int64)
        self._clock = 0
        self._open: set[Trail] = set()
        self._promised = 0

    def open(self, max_length: int) -> Trail | None:
        """None while the open paths might need the room."""
        if self._promised + max_length > self.capacity:
            return None
        self._promised += max_length
        self._open.add(path := Trail(max_length))
        return path

    def close(self, path: Trail) -> None:
        self._open.remove(path)
        self._promised -= len(path.room)
        self._clock += 1
        self._last_used[path.slots] = self._clock

    def extend(self, path: Trail, tokens: Sequence[int]) -> int:
        """Add tokens to a path. Returns how many of them, all at the end, got new slots that the caller must fill."""
        slot, known = int(path.room[path.length - 1]) if path.length else _ROOT, []
        for token in tokens:
            if (child := self._children.get((slot, token))) is None:
                break
            known.append(slot := child)
        self._append(path, known)
        new = self._take(len(tokens) - len(known))
        for token, child in zip(tokens[len(known) :], new, strict=True):
            self._edges[child] = edge = slot, token
            self._children[edge] = slot = child
        self._append(path, new)
        return len(new)

    def _append(self, path: Trail, slots: list[int]) -> None:
        if slots:
            path.room[path.length : path.length + len(slots)] = slots
            path.length += len(slots)

    def _take(self, count: int) -> list[int]:
        if (missing := count - len(self._free)) > 0:
            start = len(self._edges)
            untouched = range(start, min(start + missing, self.capacity))  # low slots first: memory is paged in on use
            self._edges += [(_ROOT, _ROOT)] * len(untouched)
            self._free += reversed(untouched)
            if len(self._free) < count:
                self._evict(max(count - len(self._free), self.capacity // 8))
        return [self._free.pop() for _ in range(count)]

    def _evict(self, count: int) -> None:
        idle = np.ones(self.capacity, dtype=bool)
        idle[self._free] = False
        for path in self._open:
            idle[path.slots] = False
        dates = np.sort(self._last_used[idle])
        gone = np.flatnonzero(idle & (self._last_used <= dates[:count][-1])).tolist()
        for slot in gone:
            del self._children[self._edges[slot]]
        self._free += reversed(gone)
