"""A teacher's episodes as few-shot examples."""

from collections.abc import Sequence

from ragen_tasks.episode.chat.reasoning import as_thought
from ragen_tasks.episode.transcript import Message, Transcript

#: Calls are named by their turn's number, and APIs need each name to be unique. So examples count from here.
_FIRST_NUMBER = 5000


def as_messages(transcripts: Sequence[Transcript]) -> list[Message]:
    """Each episode's prompt and all of its turns, popped ones too, up to its last reply."""
    messages: list[Message] = []
    for transcript in transcripts:
        messages.append({"role": "user", "content": transcript.prompt})
        if transcript.running_text:
            messages.append(
                {"role": "assistant", "content": transcript.running_text.message(transcript.turns)["content"]}
            )
            continue
        for turn in transcript.turns:
            shown = turn.model_copy(update={"kept": as_thought(turn.kept)})  # which no chat template erases
            messages += shown.messages(_FIRST_NUMBER + len(messages))
        if messages[-1]["role"] == "user":  # the next prompt is a user message too, and roles must alternate
            messages.pop()
    return messages
