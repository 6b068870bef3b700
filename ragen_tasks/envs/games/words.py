"""An action space of words, and what the built-in games that have one share."""

import string
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.spaces import Text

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


class WordEnv(gymnasium.Env[str, str]):
    """An environment that shows text and takes one of a few words, in any letter case."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012 (Gymnasium declares it so)
    action_space: Words

    def __init__(self, actions: Iterable[str], symbols: str, render_mode: str | None) -> None:
        self.render_mode = render_mode
        self.action_space = Words(actions)
        self.observation_space = _texts(symbols)

    def _word(self, action: str) -> str:
        word = self.action_space.match(str(action))
        if word is None:
            raise InputError(f"{action!r} is not an action here. Use one of {', '.join(self.action_space.words)}.")
        return word

    def _instance(self, options: Mapping[str, Any] | None, *keys: str) -> Mapping[str, Any] | None:
        """The instance that `reset` was given, if any. It must have these keys."""
        instance = (options or {}).get("instance")
        if instance is not None and (missing := [key for key in keys if key not in instance]):
            raise InputError(f"An instance of {type(self).__name__} needs {missing}. This has {list(instance)}.")
        return instance


@cache  # a space takes longer to build than an episode to play
def _texts(symbols: str) -> Text:
    return Text(200_000, charset=frozenset(string.printable + symbols))
