"""How much of a context is free, for `show_room` and for memory rules."""

import json
from collections.abc import Sequence

from ragen_tasks.episode.transcript import Message, ToolSchema, Transcript

_LINE = "Room left: about {tokens} tokens."
_TOKENS_PER_CHAR = 0.25  # where the policy counts none


def estimate_tokens(messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> int:
    """For a context that nobody counts. By bytes, since other scripts take more tokens a character."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    texts = [*(message["content"] or "" for message in messages), *map(json.dumps, [*calls, *tools])]
    return int(sum(len(text.encode(errors="replace")) for text in texts) * _TOKENS_PER_CHAR)


def room_rule(capacity: int) -> str:
    """What the prompt says of a context that may have so many tokens."""
    return f"Your context holds {capacity} tokens. If it grows past that, the episode ends unsuccessfully."


class Room:
    """Estimates for the context that follows an episode's latest turn.

    A text is taken to have as many tokens a character as the last context had. So this needs no tokenizer, and
    replays from the token counts in an entry.
    """

    def __init__(self, transcript: Transcript, capacity: int) -> None:
        self._transcript, self._capacity = transcript, capacity

    def left(self, beside: str = "") -> float:
        """How many more tokens it can hold, if `beside` is added to it."""
        played, counted = len(self._transcript.turns), self._transcript.turns[-1].prompt_tokens
        counted = counted and counted - self._transcript.example_tokens
        rate = counted / self._characters(played - 1) if counted else _TOKENS_PER_CHAR
        return self._capacity - rate * (self._characters(played) + len(beside))

    def line(self) -> str:
        """What ends an observation under `show_room`."""
        return _LINE.format(tokens=max(int(self.left(_LINE)), 0) // 10 * 10)

    def _characters(self, after: int) -> int:
        """Replies count in full, since what stays of them depends on the chat template, which replay lacks."""
        context = self._transcript.model_copy(update={"examples": []}).context(after)
        turns = self._transcript.stack(after)
        shown = [message for message in context if message["role"] != "assistant"]
        observed = [turn.observation for turn in turns] if self._transcript.running_text else []
        texts = [*(message["content"] for message in shown), *observed, *(turn.reply for turn in turns)]
        return max(sum(map(len, texts)), 1)
