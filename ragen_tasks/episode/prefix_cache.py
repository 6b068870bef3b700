"""What an episode's prompts cost under a prefix cache."""

import json
from bisect import bisect_left

from ragen_tasks.episode.encoding import Prompt


class PrefixCache:
    """An ideal cache, which holds all earlier prompts of one episode and matches them token by token.

    A prompt without token ids is matched by characters, and the share of those that missed is applied to its tokens.
    """

    def __init__(self) -> None:
        self._prompts: list[str] = []  # sorted, so that a new one shares the most with a neighbour
        self._missed = self._length = 0
        self._tokens: int | None = 0

    def add(self, prompt: Prompt, tokens: int | None) -> int | None:
        """How many tokens have missed the cache so far. None once a prompt's `tokens` are unknown."""
        if tokens is None or self._tokens is None:
            self._tokens = None
            return None
        text = _as_text(prompt)
        place = bisect_left(self._prompts, text)
        neighbours = self._prompts[max(place - 1, 0) : place + 1]
        self._missed += len(text) - max((_shared(text, other) for other in neighbours), default=0)
        self._length, self._tokens = self._length + len(text), self._tokens + tokens
        extends = place > 0 and text.startswith(self._prompts[place - 1])
        self._prompts[place - extends : place] = [text]
        return round(self._tokens * self._missed / max(self._length, 1))

    def clear(self) -> None:
        """Free the prompts, once the episode is over."""
        self._prompts.clear()


def _as_text(prompt: Prompt) -> str:
    if prompt.ids is not None:
        return "".join(map(chr, prompt.ids))
    parts = [*prompt.tools, *([message["content"], message.get("tool_calls")] for message in prompt.messages)]
    return "".join(json.dumps(part, ensure_ascii=False) for part in parts)


def _shared(first: str, second: str) -> int:
    """The length of their common prefix."""
    return bisect_left(range(1, len(first) + 1), True, key=lambda length: not second.startswith(first[:length]))
