"""The keys of a task that shape each of its episodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ragen_tasks.episode.formats import FORMATS, Format
from ragen_tasks.episode.formats.agent import AgentFormat
from ragen_tasks.episode.formats.running import RunningTextFormat
from ragen_tasks.episode.memory import MemorySettings
from ragen_tasks.episode.prompt import PromptTemplate
from ragen_tasks.episode.toolbox.settings import McpEntry, parse_entry, with_absolute_paths
from ragen_tasks.episode.transcript import RunningText
from ragen_tasks.errors import suggest
from ragen_tasks.user_code.loading import class_named, with_absolute_path

#: Seconds for users' code where `step_timeout` sets no limit.
DEFAULT_TIMEOUT = 120


class EpisodeSettings(MemorySettings):
    """The memory, the format, the prompt, the tools, the outcome and the limits."""

    #: The values of `outcome` that need no code of the user's.
    built_in_outcomes: ClassVar[tuple[str, ...]] = ()

    task: str
    kind: str
    max_turns: PositiveInt
    max_tokens: PositiveInt
    max_context_tokens: PositiveInt
    format: str = "tags"
    step_timeout: float | None = Field(DEFAULT_TIMEOUT, gt=0, le=10**6)  # for an environment's reset, step or close
    max_open_envs: PositiveInt | None = None  # how many episodes a process plays at once

    prompt: Literal["full", "short"] = "full"  # short: no instructions, for tiny models that are taught the task
    system: str | None = None  # by default, the instance's own
    instructions: str | None = None
    prompt_template: str | None = None
    show_room: bool = False  # each observation says how many tokens the context still has room for
    num_fewshot: NonNegativeInt = Field(0, le=64)  # how many of the teacher's episodes stand before the prompt

    # For a format that is one running text. By default each is the format's own.
    max_observation_tokens: PositiveInt | None = None  # only so many of an observation are shown
    retry_note: str | None = Field(None, min_length=1)  # what answers a reply that has no action

    tools: tuple[str | McpEntry, ...] = ()
    tool_timeout: float = Field(30, gt=0, le=10**6)  # seconds for each call
    max_tool_chars: int = Field(4000, ge=100)  # of each result

    outcome: str | None = None  # by default, the environment's rewards
    agent: str | None = None

    @property
    def format_class(self) -> type[Format]:
        """The class that `format` names."""
        if self.agent:
            return AgentFormat
        return class_named(self.format, "format", FORMATS, Format)  # type: ignore[type-abstract]

    @property
    def running_text(self) -> RunningText | None:
        """How a context is written, if the format makes one assistant turn of all replies."""
        syntax = self.format_class
        if not issubclass(syntax, RunningTextFormat):
            return None
        limit = self.max_observation_tokens or syntax.max_observation_tokens
        return RunningText(separator=syntax.separator, max_observation_tokens=limit)

    @property
    def outcome_function(self) -> str | None:
        """`outcome`, if it names the user's code."""
        return None if self.outcome in self.built_in_outcomes else self.outcome

    @classmethod
    def locate_code(cls, keys: dict[str, Any], resolve: Callable[[str], Path]) -> dict[str, Any]:
        """One file's keys, with the paths of the user's code made absolute."""
        names = [key for key in ("memory", "format", "outcome", "agent") if key in keys]
        keys = {**keys, **{key: with_absolute_path(keys[key], resolve) for key in names}}
        if isinstance(keys.get("tools"), list):
            keys["tools"] = [with_absolute_paths(entry, resolve) for entry in keys["tools"]]
        return keys

    @classmethod
    def settle_memory(cls, keys: dict[str, Any]) -> dict[str, Any]:
        has_default = keys.get("memory") is None and keys.get("history") is None
        return super().settle_memory({**keys, "memory": "full"} if keys.get("agent") and has_default else keys)

    @field_validator("tools", mode="before")
    @classmethod
    def _read_tools(cls, entries: Any) -> Any:
        if entries is not None and not isinstance(entries, list | tuple):
            raise ValueError(f"give a list, such as [tools.py:add], not {entries!r}")
        return [parse_entry(entry) for entry in entries or ()]

    @field_validator("prompt_template")
    @classmethod
    def _compile_the_template(cls, source: str | None) -> str | None:
        if source is not None:
            PromptTemplate(source)
        return source

    @field_validator("outcome")
    @classmethod
    def _name_an_outcome(cls, outcome: str | None) -> str | None:
        if outcome is None or outcome in cls.built_in_outcomes or ":" in outcome:
            return outcome
        if not cls.built_in_outcomes:
            raise ValueError(f"this task has no gold answers, so give file.py:function, not {outcome!r}")
        choice = suggest(outcome, cls.built_in_outcomes)
        raise ValueError(f"there is no outcome {outcome!r}. {choice} Your own is file.py:function")

    @model_validator(mode="after")
    def _leave_room_for_a_prompt(self) -> "EpisodeSettings":
        if self.max_tokens >= self.max_context_tokens:
            raise ValueError(
                f"max_tokens ({self.max_tokens}) leaves no room for a prompt. "
                f"Raise max_context_tokens ({self.max_context_tokens})."
            )
        return self

    @model_validator(mode="after")
    def _fit_the_format(self) -> "EpisodeSettings":
        if self.running_text is None:
            for key in ("max_observation_tokens", "retry_note"):
                if getattr(self, key):
                    raise ValueError(f"`{key}` is for the formats search_r1 and agentic_rag_r1. Set it to null")
        elif self.show_room:
            raise ValueError(f"`format: {self.format}` has no place for the line of `show_room`. Remove one of them")
        return self

    @model_validator(mode="after")
    def _leave_the_context_to_the_agent(self) -> "EpisodeSettings":
        defaults = {key: type(self).model_fields[key].default for key in ("format", "num_fewshot", "show_room")}
        for key, default in {"memory": "full", **defaults}.items():
            if self.agent and getattr(self, key) != default:
                raise ValueError(f"an `agent` writes its own contexts, so `{key}` has no effect. Set it to {default}")
        return self
