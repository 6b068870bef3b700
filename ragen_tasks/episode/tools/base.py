"""What all of users' tools have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from ragen_tasks.episode.tool import Tool
from ragen_tasks.user_code.blame import Fault


class ToolResult(NamedTuple):
    """What the model is told of one call."""

    text: str
    is_error: bool = False
    is_refused: bool = False  # its arguments did not fit, so the tool never ran
    is_late: bool = False
    error: Exception | None = None

    @property
    def fault(self) -> Fault | None:
        """How the tool failed, if it did."""
        return Fault.of(self.text, self.error, is_exact=True) if self.is_error else None


def timed_out(name: str, seconds: float) -> ToolResult:
    """The result of a call that took too long."""
    return ToolResult(f"Error: {name} gave no result in {seconds:g} s.", is_error=True, is_late=True)


class ToolSource(ABC):
    """One entry of the key `tools`, in one episode."""

    @abstractmethod
    async def open(self) -> list[Tool]:
        """Set it up, and give its tools."""

    @abstractmethod
    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        """Carry out one call within the time limit. It raises `ServerError` for an infrastructure error."""

    async def close(self) -> None:  # noqa: B027 (optional)
        """Free what the episode held. It is called also if `open` raised."""
