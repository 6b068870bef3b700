"""What the formats share in which an episode is one assistant turn that grows."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ragen_tasks.episode.formats.base import Format
from ragen_tasks.episode.tool import Tool
from ragen_tasks.errors import InputError


class RunningTextFormat(Format):
    """Replies and observations follow one another with no chat marker between them, so the model continues a text.

    A reply ends with its action. What a model writes past that is neither shown to it again nor trained on.
    """

    #: Follows each reply.
    separator: ClassVar[str] = ""
    #: How many tokens of an observation are shown, unless the task says otherwise. None is all.
    max_observation_tokens: ClassVar[int | None] = None

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__(tools, think, escape_every_tag)
        if not any(tool.is_final for tool in tools):
            raise InputError("A running text ends with a final answer, and this task asks none. Set `format: tags`.")

    @abstractmethod
    def end_of(self, reply: str) -> int | None:
        """Where the closing tag that ends a reply ends. None if it has none."""

    @abstractmethod
    def as_observation(self, text: str, is_result: bool) -> str:
        """What stands in the text for a call's result, or else for the `reminder`."""

    def is_complete(self, reply: str) -> bool:
        return self.end_of(reply) is not None

    def request(self, actions: int) -> str:
        return ""

    def with_think_tags(self, reply: str) -> str:
        return reply
