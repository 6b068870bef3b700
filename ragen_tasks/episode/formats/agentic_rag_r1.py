"""`format: agentic_rag_r1`: the running text of the AgenticRAG-R1 paper (arXiv 2608.29622, algorithm 1)."""

import re
from collections.abc import Sequence

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.episode.formats.base import Reading
from ragen_tasks.episode.formats.parsing import respelt
from ragen_tasks.episode.formats.running import RunningTextFormat
from ragen_tasks.episode.tool import Tool

OBSERVATION = "Observation"

#: The paper's queries start with the name of its search tool, which is no part of the query.
_TOOL_NAME = "[Wiki_RAG]:"


class AgenticRagFormat(RunningTextFormat):
    """A reply ends at the first closing tag of an action, and a thought is an action like any other.

    Tags are written with a capital, and read in any letter case.
    """

    separator = "\n"

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__(tools, think, escape_every_tag)
        self._by_tag = {_capitalised(tag): tool for tool in tools for tag in (tool.name, *tool.aliases)}
        self.tags = tuple(self._by_tag)
        self.stops = tuple(f"</{_capitalised(name)}>" for name in self.tools)
        self._closing_tag = re.compile(f"</({'|'.join(map(re.escape, self.tags))})>")

    def explain(self, rules: str) -> str:
        listed = [tool for tool in self.tools.values() if tool.description]
        lines = [f"{rules} Each step is one of these actions:".lstrip()]
        lines += [f"{self._example(tool)} {tool.description}{tool.argument_notes}" for tool in listed]
        if not self.main_tool.is_final:
            lines.append(f"Results follow their action between <{OBSERVATION}> and </{OBSERVATION}>.")
        return "\n".join(lines)

    def reminder(self) -> str:
        return f"That was no action. Write one, such as {self._example(self.main_tool)}."

    def as_observation(self, text: str, is_result: bool) -> str:
        return f"<{OBSERVATION}> {text} </{OBSERVATION}>\n"

    def end_of(self, reply: str) -> int | None:
        closed = self._closing_tag.search(respelt(reply, self.tags))
        return closed.end() if closed else None

    def read(self, reply: str) -> Reading:
        text = respelt(reply, self.tags)
        closed = self._closing_tag.search(text)
        if closed is None:
            return Reading(self.escape(reply, self.tags))
        opening, tool = f"<{closed[1]}>", self._by_tag[closed[1]]
        before, opened, _ = text[: closed.start()].rpartition(opening)
        body = reply[len(before + opened) : closed.start()].strip().removeprefix(_TOOL_NAME)
        calls = self._calls(tool, body) if opened or tool.name == "think" else []  # a template may open a thought
        kept = reply[len(before) if calls and tool.stands_alone else 0 : closed.end()]
        return Reading(self.escape(kept, self.tags), calls)

    def write(self, tool: str, *texts: str) -> str:
        return f"<{_capitalised(tool)}> {' '.join(texts).strip()} </{_capitalised(tool)}>"

    def escape(self, text: str, keep: Sequence[str] = ()) -> str:
        return without_markers(text, (*self.tags, OBSERVATION), keep, any_case=True)

    def _example(self, tool: Tool) -> str:
        return self.write(tool.name, tool.placeholder)


def _capitalised(name: str) -> str:
    return name[0].upper() + name[1:]
