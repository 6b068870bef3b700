"""An action space of words."""

from collections.abc import Iterable
from typing import Any

from gymnasium import Space

from ragen_tasks.errors import InputError


class Words(Space[str]):
    """A fixed list of words, in any letter case."""

    def __init__(self, words: Iterable[str]) -> None:
        super().__init__()
        self.words = tuple(words)
        self._by_key = {word.casefold(): word for word in self.words}
        if len(self._by_key) < len(self.words):
            raise InputError(f"actions must differ in more than letter case, unlike {list(self.words)}")
        if unsayable := [word for word in self.words if not word or word != word.strip() or "||" in word]:
            raise InputError(f"an action cannot be empty, hold '||', or start or end with a space, as in {unsayable}")

    def match(self, text: str) -> str | None:
        """The word that `text` spells, if there is one."""
        return self._by_key.get(text.strip().casefold())

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and self.match(x) is not None

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        if mask is not None or probability is not None:
            raise NotImplementedError("Words are sampled uniformly; leave out `mask` and `probability`.")
        return self.words[self.np_random.integers(len(self.words))]

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Words) and other.words == self.words

    def __repr__(self) -> str:
        return f"Words({list(self.words)})"
