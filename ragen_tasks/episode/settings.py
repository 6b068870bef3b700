"""The keys of a task that shape each of its episodes."""

from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from ragen_tasks.episode.formats import FORMATS
from ragen_tasks.episode.memory import MemorySettings
from ragen_tasks.errors import suggest


class EpisodeSettings(MemorySettings):
    """The memory, the format and the limits."""

    task: str
    kind: str
    max_turns: PositiveInt
    max_tokens: PositiveInt
    max_context_tokens: PositiveInt
    prompt: Literal["full", "short"] = "full"  # short: no instructions, for tiny models that are taught the task
    format: str = "tags"
    step_timeout: float | None = Field(120, gt=0, le=10**6)  # seconds for an environment's reset, step or close

    @model_validator(mode="after")
    def _leave_room_for_a_prompt(self) -> "EpisodeSettings":
        if self.max_tokens >= self.max_context_tokens:
            raise ValueError(
                f"max_tokens ({self.max_tokens}) leaves no room for a prompt. "
                f"Raise max_context_tokens ({self.max_context_tokens})."
            )
        return self

    @model_validator(mode="after")
    def _name_a_format(self) -> "EpisodeSettings":
        if self.format not in FORMATS:
            raise ValueError(f"format: there is no format {self.format!r}. {suggest(self.format, FORMATS)}")
        return self
