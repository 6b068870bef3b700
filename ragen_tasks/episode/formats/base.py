"""What every format offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from ragen_tasks.data.escaping import as_text, without_markers
from ragen_tasks.episode.chat.reasoning import after_reasoning, with_think_tags
from ragen_tasks.episode.environment import State, StepResult
from ragen_tasks.episode.formats.parsing import parse_reply
from ragen_tasks.episode.policy import Policy
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Message, ToolCall, ToolSchema, Transcript, Turn, WrittenCall
from ragen_tasks.episode.wording import Wording
from ragen_tasks.migrations.prompts import FIRST_WORDING
from ragen_tasks.settings.spec import TaskSpec

#: Answers a memory action where there is no state to show again.
GO_AHEAD = "Go on."


def wording_of(settings: TaskSpec) -> Wording:
    """The texts of a task's `prompt_version`."""
    return FIRST_WORDING if settings.prompt_version == 1 else Wording()


def is_strict(settings: TaskSpec) -> bool:
    """Whether an action counts only if it is written exactly as the prompt says."""
    return settings.strict or settings.prompt_version == 1


class Reading(NamedTuple):
    """A reply as a format understood it."""

    kept: str  # the part that stays in the context, escaped
    calls: Sequence[ToolCall] = ()  # none if the reply is malformed
    written_calls: Sequence[WrittenCall] = ()  # under native function calling. Those not in `calls` have a result
    invalid_calls: int = 0  # those that could not be read, or are not carried out
    feedback: str = ""  # tells the model what was wrong, before the environment's


class Format(ABC):
    """The syntax of one episode. Tools that it cannot express raise `InputError`.

    Args:
        tools: The environment's and the memory's, in the order in which a prompt lists them.
        think: Whether a game's prompt asks for reasoning before the moves.
        escape_every_tag: Escape all that looks like a tag, and not only chat markers and the format's own tags.
    """

    #: The tags that hold an action.
    tags: tuple[str, ...] = ()
    #: Texts after which nothing can change how a reply is read, so sampling may stop. They stay in the reply.
    stops: tuple[str, ...] = ()
    #: Whether a tag may be written in any letter case.
    any_case = False
    #: Whether all turns are one assistant message, which the model continues.
    is_running_text: ClassVar[bool] = False

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._think, self._escape_every_tag = think, escape_every_tag
        self._words, self._is_strict, self._prefill = Wording(), False, ""  # until `begin`
        self._explains_faults = True
        #: The first tool that reaches the environment.
        self.main_tool = next(tool for tool in tools if not tool.is_note)

    @classmethod
    def check(cls, settings: TaskSpec) -> None:
        """Raise `ValueError` for settings that this format cannot heed."""
        for key in ("max_observation_tokens", "retry_note"):
            if getattr(settings, key):
                raise ValueError(f"`{key}` is for the formats search_r1 and agentic_rag_r1. Set it to null")

    def begin(self, transcript: Transcript, settings: TaskSpec) -> None:
        """Before the first turn, record what is needed to rebuild this format's contexts."""
        transcript.tools, transcript.tool_schemas = list(self.tools), self.schemas()
        self._words, self._is_strict, self._prefill = wording_of(settings), is_strict(settings), settings.prefill or ""
        self._explains_faults = settings.prompt == "full"

    @abstractmethod
    def explain(self, rules: str) -> str:
        """The task's `rules`, followed by how to reply."""

    @abstractmethod
    def request(self, actions: int) -> str:
        """The line after a state, which asks for at most so many actions."""

    @abstractmethod
    def reminder(self) -> str:
        """What answers a malformed reply, if the environment says nothing."""

    @abstractmethod
    def read(self, reply: str) -> Reading:
        """Find the calls in a reply. Any text may come, and it takes time linear in its length."""

    @abstractmethod
    def write(self, tool: str, *texts: str) -> str:
        """The reply that calls `tool` once for each text. Teachers and people reply through this."""

    def observe(self, turn: Turn, result: StepResult, state: State | None, is_over: bool) -> Turn:
        """The turn with what answers its reply: each call's result, then the feedback and the state."""
        observation = joined("\n\n", *map(self.escape, result.results), self._ending(turn, result, state))
        if not turn.well_formed:
            fault = self.fault(turn) if self._explains_faults and not turn.memory_action else ""
            observation = joined(" ", fault, observation or ("" if state else self.reminder()))
        return turn.model_copy(update={"observation": observation})

    def mend(self, reply: str, is_whole: bool) -> str:
        """A reply with its slips repaired, as `read` gets it. `is_whole` says that no token limit ended it."""
        return reply

    def fault(self, turn: Turn) -> str:
        """What was wrong with a malformed reply."""
        if turn.cut:
            return self._words.truncated
        return self._words.open_reasoning if after_reasoning(self.with_think_tags(turn.reply)) is None else ""

    def advice(self, turn: Turn, is_last_turn: bool) -> str:
        """What ends the observation of a turn that another follows, which may be the last."""
        if not is_last_turn:
            return ""
        asks_a_question = any(tool.is_final for tool in self.tools.values())
        return self._words.last_turn_to_answer if asks_a_question else self._words.last_turn

    def show(self, state: State | None) -> str:
        """A state, and the request that follows it."""
        if state is None:
            return ""
        text, request = self.escape(state.text), self.request(state.actions_allowed) if state.actions_allowed else ""
        return f"{text}\n{request}" if request else text

    def as_history(self, turn: Turn, policy: Policy, needs_reasoning: bool) -> Turn:
        """A complete turn as this policy's tokenizer and chat template will show it in later contexts."""
        return turn.model_copy(update={"kept": policy.as_history(turn.kept, needs_reasoning)})

    def end_of(self, reply: str) -> int | None:
        """Where a reply ends, if what follows its action is neither shown again nor trained on."""
        return None

    def is_complete(self, reply: str) -> bool:
        """Whether `reply` holds one of `tags`, closed and outside reasoning."""
        return parse_reply(reply, self.tags, self.any_case).block is not None

    def adopt(self, prompt: str, system: str | None) -> str | None:
        """The prompt that an instance brings, ready to be shown, if it or its system message explains this format."""
        return None

    def with_think_tags(self, reply: str) -> str:
        """A reply as `read` gets it. Tasks whose versions fix their rules leave other marks to the policy."""
        return reply if self._escape_every_tag else with_think_tags(reply)

    def schemas(self) -> list[ToolSchema]:
        """The tools that go to the model beside its messages."""
        return []

    def write_notes(self, notes: str) -> str:
        """What a teacher puts before its action, so that `notes` stay in the context and are no part of an answer."""
        return notes

    def messages(self, transcript: Transcript) -> list[Message]:
        """What the model sees now."""
        return transcript.context()

    def escape(self, text: str, keep: Sequence[str] = ()) -> str:
        """`text` with no chat marker and none of the format's tags left in it, but for the tags in `keep`."""
        return as_text(text, keep) if self._escape_every_tag else without_markers(text, self.tags, keep, self.any_case)

    def _ending(self, turn: Turn, result: StepResult, state: State | None) -> str:
        ending = GO_AHEAD if state is None and turn.memory_action else self.show(state)
        return joined("\n\n", self.escape(result.feedback), ending)

    def _calls(self, tool: Tool, body: str) -> list[ToolCall]:
        """The calls that a tool's text stands for. Those past its limit are dropped."""
        if tool.schema is not None:
            return [tool.call(body.strip())]
        parts = [part.strip() for part in (body.split(tool.separator) if tool.separator else [body])]
        if tool.separator and tool.choices and not self._is_strict:
            parts = [word for part in parts for word in _listed(part, tool.choices)]
        texts = [part for part in parts if part or tool.may_be_empty]
        return [tool.call(text) for text in texts[: tool.max_calls]]

    def _body(self, tool: str, texts: Sequence[str]) -> str:
        return f" {self.tools[tool].separator} ".join(texts)


def _listed(text: str, choices: Sequence[str]) -> list[str]:
    """The choices in a list such as "Down, Left". A text that holds any other word stays as it is."""
    words, known = re.findall(r"[^\s,;.|]+", text), {choice.casefold() for choice in choices}
    return words if words and text.casefold() not in known and known >= set(map(str.casefold, words)) else [text]


def up_to(actions: int) -> str:
    """A number of actions in words."""
    return "one action" if actions == 1 else f"up to {actions} actions"
