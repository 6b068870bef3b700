"""The user's tools in one episode."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.episode.chat.reasoning import REASONING_TAGS
from ragen_tasks.episode.tool import MAX_NAME, NAME, Tool, ToolResult, ToolSource
from ragen_tasks.episode.tools.python import PythonTools
from ragen_tasks.episode.transcript import ToolCall, map_texts
from ragen_tasks.errors import InputError
from ragen_tasks.settings.spec import TaskSpec
from ragen_tasks.settings.tools import McpEntry
from ragen_tasks.user_code.blame import Faults
from ragen_tasks.utils.threads import gather

#: What answers a call that gave nothing back.
DONE = "Done."


class ToolProvider(Protocol):
    """One entry of the key `tools`, for all episodes of a task."""

    def for_episode(self, instance: Mapping[str, Any]) -> ToolSource:
        """Its tools in one episode of this instance."""


def load_tools(entry: str | McpEntry, settings: TaskSpec) -> ToolProvider:
    """Import what an entry names. A server is started later, by the first episode."""
    if isinstance(entry, str):
        return PythonTools(entry, settings)
    from ragen_tasks.episode.tools.servers import open_server  # an extra, and slow to import

    return open_server(entry.mcp, settings.tool_timeout)


class Toolbox:
    """Carries out calls, and turns whatever comes of them into text.

    Args:
        sources: One for each entry of `tools`.
        max_chars: A longer result is truncated.
        faults: Is told how each call went.
    """

    def __init__(self, sources: Sequence[ToolSource], max_chars: int, faults: Faults) -> None:
        self._sources, self._max_chars, self._faults = sources, max_chars, faults
        self._source_of: dict[str, ToolSource] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._source_of

    async def open(self) -> list[Tool]:
        """Set the tools up, and describe them."""
        tools = []
        for source in self._sources:
            for tool in await source.open():
                self._source_of[tool.name] = source
                schema = map_texts(dict(tool.schema or {}), without_markers)
                tools.append(replace(tool, description=without_markers(tool.description), schema=schema))
        return tools

    async def run(self, call: ToolCall) -> ToolCall:
        """The call, with the text that answers it in `data["result"]`."""
        if call.refused:
            result = ToolResult(f"Error: give the arguments of {call.name} as a JSON object.", is_refused=True)
        else:
            result = await self._source_of[call.name].call(call.name, call.arguments)
        text = result.text.encode(errors="replace").decode().strip() or DONE
        if len(text) > self._max_chars:
            ending = f"… (truncated from {len(text):,} characters)"
            text = text[: self._max_chars - len(ending)] + ending
        if not result.is_refused:
            self._faults.note(f"the tool {call.name}", result.fault)
        failed = {"effective": False, "error": "timeout" if result.is_late else "raised"}
        data = {"result": text, **(failed if result.is_error else {})}
        return call.model_copy(update={"data": data, "refused": result.is_refused})

    async def close(self) -> None:
        """Free what the tools hold."""
        if self._sources:
            await gather(source.close() for source in self._sources)


def check_names(own: Sequence[Tool], built_in: Sequence[Tool]) -> None:
    """Refuse a user's tool whose calls could be taken for something else."""
    taken = {"tool_call", *REASONING_TAGS, *(name.lower() for tool in built_in for name in (tool.name, *tool.aliases))}
    for tool in own:
        if tool.name.lower() in taken:
            hint = " `env.mode: no_retrieval` frees that name." if tool.name == "search" else ""
            raise InputError(f"tools: the name {tool.name!r} is taken. Rename the tool, or leave it out.{hint}")
        if not re.fullmatch(NAME, tool.name):
            raise InputError(
                f"tools: {tool.name!r} must be a name of at most {MAX_NAME} ASCII letters, digits, - and _."
            )
        taken.add(tool.name.lower())
