"""Holding a scripted player to a task's token limits, as the run's tokenizer counts them."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from ragen_tasks.episode import Episode, Message, Policy, Reply, Task, Transcript, rollout
from ragen_tasks.episode.encoding import Prompt, encode_prompt
from ragen_tasks.episode.task import Encode
from ragen_tasks.episode.transcript import ToolSchema
from ragen_tasks.errors import InputError, needing_extra
from ragen_tasks.metrics import instance_scores
from ragen_tasks.utils.threads import run_blocking

_REPORTED = ("success_rate", "reward", "overflow_rate", "peak_context_tokens", "input_tokens", "uncached_input_tokens")


class _Player(Policy):
    def __init__(self, replies: Iterable[str], encode: Encode | None) -> None:
        self._replies, self._encode = iter(replies), encode

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        return (self._encode or super().encode)(messages, tools)

    async def reply(self, prompt: Prompt, episode: Episode) -> Reply | None:
        if (text := next(self._replies, None)) is None:
            return None
        if prompt.ids is None:
            return Reply(text)
        tokens = _tokens(self.encode, text) - _tokens(self.encode, "") + 1  # with the end token
        return Reply(text, reply_tokens=tokens) if tokens <= episode.settings.max_tokens else None


def _tokens(encode: Encode, text: str) -> int:
    """Of a context with one message."""
    return len(encode([{"role": "user", "content": text}], ()).ids or ())


def encoder_of(model: str) -> Encode:
    """With the tokenizer and chat template of a model's folder, or of its name on the Hugging Face hub."""
    with needing_extra("hf"):
        from transformers import AutoTokenizer
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise InputError(f"--tokenizer: cannot load {model}. Give a model's folder or name. {error}") from None
    return lambda messages, tools: encode_prompt(messages, tokenizer, {}, tools=tools)


def counts_tokens(task: Task) -> bool:
    """Whether the task has been given a tokenizer. Without one, a player meets no token limit."""
    return task.encode is not None and _tokens(task.encode, ".") > 0


def budget_in_words(task: Task) -> str:
    """For a baseline's method."""
    return "within the token limits" if counts_tokens(task) else "with no token limit, since there is no --tokenizer"


def play_in_budget(task: Task, episode: Episode, replies: Iterable[str]) -> Transcript:
    """Play until the episode ends, its context overflows, or a reply is longer than `max_tokens`."""
    episode.transcript.examples, episode.transcript.prefill = [], None  # which only a model needs
    return run_blocking(rollout(episode, _Player(replies, task.encode)))


def mean_costs(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """The success of these episodes and the tokens that they took, named as in results."""
    each = [instance_scores([transcript]) for transcript in transcripts]
    return {name: fmean(own.get(name, 0.0) for own in each) for name in _REPORTED if name in each[0]}
