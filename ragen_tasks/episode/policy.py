"""Whoever answers: a model, a teacher, a person or a recording."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.examples import example_tokens
from ragen_tasks.episode.transcript import Message, ToolSchema

if TYPE_CHECKING:
    from ragen_tasks.episode.episode import Episode


class Reply(NamedTuple):
    """What a policy gave for one prompt. None is what it does not know. --use_cache files store these fields."""

    text: str = ""
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cut: bool | None = None  # it reached the token limit
    entropy: float | None = None
    ids: list[int] | None = None  # as sampled
    overflow: bool = False  # the server refused the prompt for its length
    failure: str | None = None  # an infrastructure error, which ends the episode without a score
    imposed: dict[str, str] | None = None  # what became of each parameter that the server refused
    server_context: str | None = None  # with `overflow`: the server's words, unless the task's own limit was passed
    model: str | None = None  # the name under which the server answered
    native: dict[str, Any] | None = None  # what an API needs back with this message: see `with_native`


class Policy(ABC):
    """Answers the prompts of an episode."""

    #: The most tokens that it holds, where that may be less than the task allows.
    context_limit: int | None = None
    #: Whether it heeds `Prompt.options`.
    takes_options = False

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        """The prompt for a context. With token ids, a context that is too long is never sent."""
        return Prompt(messages, tools=tools)

    def example_tokens(self, examples: Sequence[Message]) -> int:
        """How many tokens these messages add to a context."""
        return example_tokens(examples, self.encode)

    def as_history(self, reply: str, needs_reasoning: bool) -> str:
        """What the model will see of one of its earlier replies, since many chat templates erase reasoning.

        Args:
            reply: As the format keeps it.
            needs_reasoning: The reply is pointless without its reasoning, so that must stay in view.
        """
        return reply

    def first_tokens(self, text: str, count: int) -> str:
        """As much of a text as the model's first `count` tokens cover. Without a tokenizer, that is all of it."""
        return text

    @abstractmethod
    async def reply(self, prompt: Prompt, episode: "Episode") -> Reply | None:
        """The next reply, from the start of any prefill, or None to leave the episode unfinished."""


class Script(Policy):
    """Gives the replies of an iterable, each when it is due. So a generator can look at the episode in between."""

    def __init__(self, replies: Iterable[str | Reply]) -> None:
        self._replies = iter(replies)

    async def reply(self, prompt: Prompt, episode: "Episode") -> Reply | None:
        reply = next(self._replies, None)
        return Reply(reply) if isinstance(reply, str) else reply
