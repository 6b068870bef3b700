"""Signs in the replies that a server ignored the run's settings, or that something ate them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ragen_tasks.episode import Transcript, Turn

PAST_THE_LIMIT, SHRINKING = "replies_past_the_limit", "shrinking_prompts"
#: With one of these the score is not the task's, so the run stops, and `submit` refuses one that was told to go on.
GRAVE = (PAST_THE_LIMIT, SHRINKING)

_MOSTLY_IDENTICAL, _MOSTLY_EMPTY = 0.9, 0.5

#: For each mark, its likely cause and the fix.
ADVICE = {
    "identical_rollouts": "Unless the model is that sure, the server decodes greedily or ignores the seed, and pass@k "
    "is not that of samples. Turn its sampling on.",
    PAST_THE_LIMIT: "The server ignores the token limit, so the scores are not the task's. Use one that keeps to it.",
    SHRINKING: "The server probably drops the oldest messages, which hold the rules, as Ollama does. Raise "
    "its context size to the task's max_context_tokens.",
    "empty_replies": "They count as malformed. The server may put the whole reply into its reasoning field, or the "
    "reasoning may use up max_tokens.",
}


def count_slack(max_tokens: int) -> float:
    """By how many tokens a backend's count of a reply may miss the limit that it applied."""
    return 4 + max_tokens / 50


def episode_signs(transcript: Transcript, max_tokens: int) -> Counter[str]:
    """What `marks` needs of one episode. Its counts and those of `group_signs` add up."""
    return Counter(
        replies=len(transcript.turns),
        empty=sum(not turn.reply.strip() for turn in transcript.turns),
        too_long=sum(_is_too_long(turn, max_tokens) for turn in transcript.turns),
        shrinking=int(_has_shrinking_prompt(transcript)),
    )


def group_signs(rollouts: Sequence[Transcript]) -> Counter[str]:
    """What `marks` needs of the rollouts of one instance together."""
    replies = [tuple(turn.reply for turn in rollout.turns) for rollout in rollouts if rollout.turns]
    is_compared = len(replies) > 1 and any(reply.strip() for own in replies for reply in own)
    return Counter(compared=int(is_compared), identical=int(is_compared and len(set(replies)) == 1))


def marks(signs: Counter[str], temperature: float, max_tokens: int) -> dict[str, str]:
    """Each mark that a task's run has earned, by name, with its figures in words."""
    found = {}
    if temperature > 0 and signs["identical"] > _MOSTLY_IDENTICAL * signs["compared"]:
        share = f"{signs['identical']} of {signs['compared']} instances"
        found["identical_rollouts"] = f"identical rollouts on {share} at temperature {temperature:g}"
    if signs["too_long"]:
        found[PAST_THE_LIMIT] = f"{signs['too_long']} replies are past the limit of {max_tokens} tokens"
    if signs["shrinking"]:
        found[SHRINKING] = f"the prompt shrank while the context grew in {signs['shrinking']} episodes"
    if signs["empty"] > _MOSTLY_EMPTY * signs["replies"]:
        found["empty_replies"] = f"{signs['empty']} of {signs['replies']} replies are empty"
    return found


def imposed_in_words(imposed: Mapping[str, str]) -> list[str]:
    """A note for each parameter that a backend would not take as it was."""
    return [f"imposed by the backend: {name} {change}" for name, change in sorted(imposed.items())]


def aids_in_words(example_tokens: int, prefill: str | None) -> list[str]:
    """A note for each kind of help with the form of a reply."""
    examples = [f"with {example_tokens:,} tokens of examples before the prompt"] if example_tokens else []
    return [*examples, *([f"each reply was prefilled with {prefill!r:.60}"] if prefill else [])]


def imposed_in(record: Mapping[str, Any]) -> dict[str, str]:
    """What became of each parameter that the server refused, from a task's record in a results file."""
    departures = record["departures"].items()
    return {key.removeprefix("imposed."): str(own["used"]) for key, own in departures if key.startswith("imposed.")}


def record_notes(record: Mapping[str, Any]) -> list[str]:
    """What the server did to a run, from a task's record in a results file."""
    context = ["the server's context was smaller than the task's"] if "server_context" in record["departures"] else []
    estimated = ["the backend counts no tokens, so the context's limit was applied to an estimate"]
    context += estimated if record.get("context_tokens") == "estimated" else []
    return [*context, *imposed_in_words(imposed_in(record)), *record.get("marks", {}).values()]


def _is_too_long(turn: Turn, max_tokens: int) -> bool:
    """Words give a lower bound that needs no count from the backend."""
    most = int(max_tokens + count_slack(max_tokens))
    return max(turn.reply_tokens or 0, len(turn.reply.split(maxsplit=most))) > most


def _has_shrinking_prompt(transcript: Transcript) -> bool:
    """Whether the server counted fewer tokens, or stopped counting more, after a turn that removed nothing."""
    has_grown = False
    for played, (turn, following) in enumerate(pairwise(transcript.turns), start=1):
        slides = transcript.history is not None and played > transcript.history.turns
        is_edited = turn.is_edit or slides or turn.agent_call
        if is_edited or not (turn.prompt_tokens and following.prompt_tokens):
            continue
        growth = following.prompt_tokens - turn.prompt_tokens
        if growth < 0 or (growth == 0 and has_grown):
            return True
        has_grown |= growth > 0
    return False
