"""`format: tool_calls`: native function calling."""

import json
from collections.abc import Sequence

from ragen_tasks.episode.chat.call_syntax import find_calls, write_call
from ragen_tasks.episode.chat.reasoning import END_THINK, THINK, after_reasoning, as_thought
from ragen_tasks.episode.environment import State, StepResult
from ragen_tasks.episode.formats.base import Format, Reading, up_to
from ragen_tasks.episode.policy import Policy
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.tools.toolbox import DONE
from ragen_tasks.episode.transcript import ToolCall, ToolSchema, Turn, WrittenCall, map_texts

#: The most calls of one reply that are carried out, unless a game allows more moves.
MAX_PARALLEL_CALLS = 8


class ToolCallsFormat(Format):
    """Tools go to the model as schemas, and each call gets a message of role `tool`.

    A reply with no call is the final answer, in a task that has one. The reasoning before calls is kept, and the
    chat template or the API decides how long the model sees it.
    """

    tags = ("tool_call",)

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__([tool for tool in tools if tool.name != "think"], think, escape_every_tag)
        self._final = next((tool for tool in tools if tool.is_final), None)
        self._callable = {name: tool for name, tool in self.tools.items() if not tool.is_final}

    def schemas(self) -> list[ToolSchema]:
        return [tool.function_schema() for tool in self._callable.values()]

    def explain(self, rules: str) -> str:
        if self._final is None:
            return f"{rules}\nAct by calling {self.main_tool.name}, once for each action.".lstrip("\n")
        if not self._callable:
            return rules
        return f"{rules} Call tools as you need them. A reply without a call {self._final.description}".lstrip()

    def request(self, actions: int) -> str:
        return f"Give {up_to(actions)} by calling {self.main_tool.name}."

    def reminder(self) -> str:
        ending = ", or give the final answer without a call" if self._final else ""
        return f"That was no valid call. Call one of your tools{ending}." if self._callable else "That was no answer."

    def with_think_tags(self, reply: str) -> str:
        return reply  # `read` must first tell reasoning from arguments

    def read(self, reply: str) -> Reading:
        content, written, unreadable = find_calls(reply, self.schemas())
        kept, said = self.escape(content, keep=["think"]).strip(), (after_reasoning(content) or "").strip()
        if unreadable:
            return Reading(kept, feedback=f"A call could not be read, so none was carried out: {unreadable}.")
        if not written:
            return Reading(kept, [self._final.call(said)] if self._final and said else [])

        calls: list[ToolCall] = []
        for call in written:
            if refusal := self._refusal(call, calls):
                call.result = refusal
            else:
                calls.append(self._callable[call.name].typed_call(call.arguments))
            call.arguments = map_texts(call.arguments, self.escape)
        stands_alone = calls and self.tools[calls[0].name].stands_alone
        return Reading("" if stands_alone else kept, calls, written, len(written) - len(calls))

    def as_history(self, turn: Turn, policy: Policy, needs_reasoning: bool) -> Turn:
        if needs_reasoning:
            return turn.model_copy(update={"kept": as_thought(turn.kept)})
        if turn.written_calls:
            return turn
        return turn.model_copy(update={"kept": (after_reasoning(turn.kept) or "").strip()})

    def write_notes(self, notes: str) -> str:
        return notes and f"{THINK}{notes}{END_THINK}"

    def observe(self, turn: Turn, result: StepResult, state: State | None, is_over: bool) -> Turn:
        """Each call gets a result, and the last one also the feedback and the state."""
        if not turn.written_calls:
            return super().observe(turn, result, state, is_over)
        results = map(self.escape, result.results)
        texts = [call.result or next(results) for call in turn.written_calls]
        texts[-1] = joined("\n\n", texts[-1], self._ending(turn, result, state))
        written = [
            call.model_copy(update={"result": text or DONE})
            for call, text in zip(turn.written_calls, texts, strict=True)
        ]
        observation = joined("\n\n", *(call.result for call in written))
        return turn.model_copy(update={"observation": observation, "written_calls": written})

    def write(self, tool: str, *texts: str) -> str:
        if tool == "think":
            return f"{THINK}{' '.join(texts)}{END_THINK}"
        if self.tools[tool].is_final:
            return " ".join(texts)
        return "\n".join(write_call(tool, self.tools[tool].call(text).arguments) for text in texts)

    def _refusal(self, call: WrittenCall, accepted: Sequence[ToolCall]) -> str | None:
        """Why a call is not carried out after those that are."""
        tool = self._callable.get(call.name)
        if tool is None:
            return f"Error: there is no tool {call.name}. The tools are: {', '.join(self._callable) or 'none'}."
        if accepted and (tool.is_note or self.tools[accepted[0].name].is_note):
            return f"Not carried out: {call.name if tool.is_note else accepted[0].name} needs a reply of its own."
        limit = MAX_PARALLEL_CALLS if tool.example is None else tool.max_calls
        if sum(earlier.name == call.name for earlier in accepted) >= limit:
            return f"Not carried out: a reply may hold {up_to(limit)} of this kind."
        if tool.schema is None and not tool.takes(call.arguments):  # the others check their own arguments
            return f"Error: {tool.name} takes one argument, such as {json.dumps({tool.parameter: 'text'})}."
        return None
