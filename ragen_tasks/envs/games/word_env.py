"""What our environments share."""

import string
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import gymnasium
from gymnasium.spaces import Text

from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.errors import InputError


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
