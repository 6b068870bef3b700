"""The format of a task with an `agent`, which writes the contexts and reads the replies itself."""

from typing import NoReturn

from ragen_tasks.episode.formats.base import Format
from ragen_tasks.errors import InputError


class AgentFormat(Format):
    """The prompt has the task, and no syntax."""

    def explain(self, rules: str) -> str:
        if any(tool.is_final for tool in self.tools.values()) and rules and "as few words" not in rules:
            return f"{rules} Give the final answer in as few words as possible."
        return rules

    def request(self, actions: int) -> str:
        return ""

    def reminder(self) -> str:
        return ""

    def read(self, reply: str) -> NoReturn:
        raise InputError(_PLAYED_BY_THE_AGENT)

    def write(self, tool: str, *texts: str) -> NoReturn:
        raise InputError(_PLAYED_BY_THE_AGENT)


_PLAYED_BY_THE_AGENT = "This task is played by its `agent`. To give replies in its place, set `agent: null`."
