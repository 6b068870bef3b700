"""What the formats share in which an episode is one assistant turn that grows."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ragen_tasks.episode.environment import State, StepResult
from ragen_tasks.episode.formats.base import Format
from ragen_tasks.episode.policy import Policy
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import RunningText, Transcript, Turn
from ragen_tasks.errors import InputError
from ragen_tasks.settings.spec import TaskSpec


class RunningTextFormat(Format):
    """Replies and observations follow one another with no chat marker between them, so the model continues a text.

    A reply ends with its action. What a model writes past that is neither shown to it again nor trained on.
    """

    is_running_text = True
    #: Follows each reply.
    separator: ClassVar[str] = ""
    #: How many tokens of an observation are shown, unless the task says otherwise. None is all.
    max_observation_tokens: ClassVar[int | None] = None

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__(tools, think, escape_every_tag)
        if not any(tool.is_final for tool in tools):
            raise InputError("A running text ends with a final answer, and this task asks none. Set `format: tags`.")

    @classmethod
    def check(cls, settings: TaskSpec) -> None:
        if settings.show_room:
            raise ValueError(f"`format: {settings.format}` has no place for the line of `show_room`. Remove one")
        if settings.prefill:
            raise ValueError(f"under `format: {settings.format}` a reply continues the text, and takes no `prefill`")

    def begin(self, transcript: Transcript, settings: TaskSpec) -> None:
        super().begin(transcript, settings)
        self._retry_note = settings.retry_note
        self._shown_tokens = settings.max_observation_tokens or self.max_observation_tokens
        transcript.running_text = RunningText(separator=self.separator, max_observation_tokens=self._shown_tokens)

    def observe(self, turn: Turn, result: StepResult, state: State | None, is_over: bool) -> Turn:
        if not turn.well_formed:
            observation = self.as_observation(self._retry_note or self.reminder(), is_result=False)
        elif turn.memory_action or is_over:
            observation = ""
        else:
            text = joined("\n\n", *map(self.escape, result.results), self._ending(turn, result, state))
            observation = self.as_observation(text, is_result=True)
        return turn.model_copy(update={"observation": observation})

    def as_history(self, turn: Turn, policy: Policy, needs_reasoning: bool) -> Turn:
        shown = policy.first_tokens(turn.observation, self._shown_tokens) if self._shown_tokens else turn.observation
        cut = turn.cut and not self.is_complete(turn.reply)  # the limit may have ended only what followed the action
        return turn.model_copy(update={"observation": shown, "cut": cut})

    @abstractmethod
    def end_of(self, reply: str) -> int | None:
        """Where the closing tag that ends a reply ends. None if it has none."""

    @abstractmethod
    def as_observation(self, text: str, is_result: bool) -> str:
        """What stands in the text for a call's result, or else for the `reminder`."""

    def is_complete(self, reply: str) -> bool:
        return self.end_of(reply) is not None

    def advice(self, turn: Turn, is_last_turn: bool) -> str:
        return ""

    def request(self, actions: int) -> str:
        return ""

    def with_think_tags(self, reply: str) -> str:
        return reply
