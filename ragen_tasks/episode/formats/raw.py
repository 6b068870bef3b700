"""`format: raw`: the reply is the action."""

from collections.abc import Sequence

from ragen_tasks.episode.chat.reasoning import after_reasoning
from ragen_tasks.episode.formats.base import Format, Reading, up_to
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Turn
from ragen_tasks.errors import InputError


class RawFormat(Format):
    """All that follows any reasoning goes to the environment's one tool."""

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__(tools, think, escape_every_tag)
        if others := [tool.name for tool in tools if tool is not self.main_tool and tool.description]:
            raise InputError(
                f"Under `format: raw` a reply cannot say which action it is, and beside {self.main_tool.name} this "
                f"task and its memory have {', '.join(others)}. Set `format: tags`."
            )

    def explain(self, rules: str) -> str:
        example = self.main_tool.example
        return rules if not example else f"{rules}\nReply in this form: {example}".lstrip("\n")

    def request(self, actions: int) -> str:
        return f"Reply with {up_to(actions)} and nothing else."

    def reminder(self) -> str:
        return "That reply was empty. Try again."

    def advice(self, turn: Turn, is_last_turn: bool) -> str:
        return ""  # such games speak for themselves

    def read(self, reply: str) -> Reading:
        said = after_reasoning(reply)
        calls = [] if said is None else self._calls(self.main_tool, said)
        return Reading(self.escape(reply, keep=["think"]), calls)

    def write(self, tool: str, *texts: str) -> str:
        return self._body(tool, texts)
