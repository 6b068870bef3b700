"""`show_room`: telling the model how much of its context is free."""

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


def room_left(transcript: Transcript, capacity: int) -> str:
    """The line that ends the latest observation.

    The next context is taken to have as many tokens a character as the last one had. So this needs no tokenizer,
    and replays from the token counts in an entry.
    """
    played, counted = len(transcript.turns), transcript.turns[-1].prompt_tokens
    rate = counted / _characters(transcript, played - 1) if counted else _TOKENS_PER_CHAR
    free = capacity - rate * (_characters(transcript, played) + len(_LINE))
    return _LINE.format(tokens=max(int(free), 0) // 10 * 10)


def _characters(transcript: Transcript, after: int) -> int:
    """Replies count in full, since what stays of them depends on the chat template, which replay lacks."""
    shown = sum(len(message["content"]) for message in transcript.context(after) if message["role"] != "assistant")
    return max(shown + sum(len(turn.reply) for turn in transcript.stack(after)), 1)
