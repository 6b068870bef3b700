"""Episodes that stand before the prompt, outside the task's token budget."""

from collections.abc import Callable, Sequence

from ragen_tasks.episode.chat.reasoning import as_thought
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.room import estimate_tokens
from ragen_tasks.episode.transcript import Message, Transcript

#: Calls are named by their turn's number, and APIs need each name to be unique. So examples count from here.
_FIRST_NUMBER = 5000
#: Stands for the prompt where examples are counted.
ANY_PROMPT: Message = {"role": "user", "content": "."}


def as_examples(transcripts: Sequence[Transcript]) -> list[Message]:
    """Each episode's prompt and all of its well-formed turns, popped ones too, up to its last reply."""
    messages: list[Message] = []
    for transcript in transcripts:
        turns = [turn for turn in transcript.turns if turn.well_formed]
        messages.append({"role": "user", "content": transcript.prompt})
        if transcript.running_text:
            messages.append({"role": "assistant", "content": transcript.running_text.message(turns)["content"]})
            continue
        for turn in turns:
            shown = turn.model_copy(update={"kept": as_thought(turn.kept), "native": None})  # no template erases it
            messages += shown.messages(_FIRST_NUMBER + len(messages))
        if messages[-1]["role"] == "user":  # the next prompt is a user message too, and roles must alternate
            messages.pop()
    return messages


def example_tokens(examples: Sequence[Message], encode: Callable[[Sequence[Message]], Prompt]) -> int:
    """How many tokens they add to a context. An estimate, if `encode` gives no ids."""
    if not examples:
        return 0
    given, bare = (encode(messages).ids for messages in ([*examples, ANY_PROMPT], [ANY_PROMPT]))
    return len(given) - len(bare) if given and bare else estimate_tokens(examples)
