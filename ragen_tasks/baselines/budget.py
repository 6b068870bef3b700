"""Holding a scripted player to a task's token limits, with no model and no tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from ragen_tasks.episode import Episode, Reply, Script, Transcript, rollout
from ragen_tasks.metrics import instance_scores
from ragen_tasks.utils.threads import run_blocking

_PIECES = re.compile(r"\w+|[^\w\s]+")
_TOKENS_PER_MESSAGE = 4  # what a chat template adds
_REPORTED = ("success_rate", "reward", "overflow_rate", "peak_context_tokens", "input_tokens")


def fewest_tokens(text: str) -> int:
    """One for each word and each run of symbols. Real tokenizers need more, so this errs in a player's favour.

    >>> fewest_tokens("<search>mentor of Bafuki</search>")
    9
    """
    return len(_PIECES.findall(text))


def play_in_budget(episode: Episode, replies: Iterable[str]) -> Transcript:
    """Play until the episode ends, its context overflows, or a reply is longer than `max_tokens`."""

    def counted() -> Iterator[Reply]:
        for text in replies:
            if (tokens := fewest_tokens(text)) > episode.settings.max_tokens:
                return
            context = sum(fewest_tokens(message["content"]) + _TOKENS_PER_MESSAGE for message in episode.messages())
            yield Reply(text, prompt_tokens=context, reply_tokens=tokens)

    return run_blocking(rollout(episode, Script(counted())))


def mean_costs(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """The success of these episodes and the tokens that they took, named as in results."""
    each = [instance_scores([transcript]) for transcript in transcripts]
    return {name: fmean(own.get(name, 0.0) for own in each) for name in _REPORTED if name in each[0]}
