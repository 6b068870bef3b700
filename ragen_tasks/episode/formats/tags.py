"""`format: tags`: an action is `<tool>text</tool>`, after any reasoning."""

from collections.abc import Sequence

from ragen_tasks.episode.chat.reasoning import THINK, after_reasoning
from ragen_tasks.episode.formats.base import Format, Reading, up_to
from ragen_tasks.episode.formats.parsing import Block, Parsed, parse_reply
from ragen_tasks.episode.tool import Tool


class TagsFormat(Format):
    """The first action outside reasoning counts. What follows it is ignored, and does not stay in the context.

    In a task that asks a question, tags may have any letter case.
    """

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__(tools, think, escape_every_tag)
        self._by_tag = {tag: tool for tool in tools for tag in (tool.name, *tool.aliases)}
        self.tags = tuple(tag for tag in self._by_tag if tag != "think")
        self.any_case = any(tool.is_final for tool in tools) and not escape_every_tag

    def explain(self, rules: str) -> str:
        main, listed = self.main_tool, [tool for tool in self.tools.values() if tool.description]
        menu = [f"{self._example(tool)} {tool.description}{tool.argument_notes}" for tool in listed]
        if main.example is not None:
            reasoning = "<think>your reasoning</think>" if self._think else ""
            lines = [rules, f"Reply in this form: {reasoning}{self._example(main)}"]
            if menu:
                lines += ["Or spend a turn, and none of your actions, on one of these:", *menu]
            return "\n".join(filter(None, lines))
        if listed == [main]:
            return f"{rules.removesuffix('.') or 'Reply'}, in this form: {self._example(main)}"
        return "\n".join([f"{rules} Each reply is one action:", *menu])

    def request(self, actions: int) -> str:
        start = "Think inside <think></think>, then give" if self._think else "Without any reasoning, give"
        name = self.main_tool.name
        notes = [f"<{tool.name}>" for tool in self.tools.values() if tool.is_note or tool.schema is not None]
        otherwise = f" Or use one of {', '.join(notes)}." if notes else ""
        return f"{start} {up_to(actions)} inside <{name}></{name}>.{otherwise}"

    def reminder(self) -> str:
        if self.main_tool.is_final:
            return f"That was no answer. Reply with {self._example(self.main_tool)}."
        return f"That was no action. Reply with one, such as {self._example(self.main_tool)}."

    def read(self, reply: str) -> Reading:
        block = self._action(parse_reply(reply, self.tags, self.any_case))
        keep = ("think", *self.tags)
        if block is None:
            is_bare = self.main_tool.is_final and not self._is_strict  # where the answer is the only action
            calls = self._calls(self.main_tool, after_reasoning(reply) or "") if is_bare else []
            return Reading(self.escape(reply, keep), calls)
        tool = self._by_tag[block.tag]
        if tool.schema is not None and (tag := self._tag_inside(block, reply[block.end :])):
            feedback = f"That call was not carried out: an argument holds the tag {tag}. In JSON, write < as \\u003c."
            return Reading(self.escape(reply, keep), feedback=feedback)
        calls = self._calls(tool, block.body)
        start = block.start if calls and tool.stands_alone else 0
        return Reading(self.escape(reply[start : block.end], keep), calls)

    def write(self, tool: str, *texts: str) -> str:
        return f"<{tool}>{self._body(tool, texts)}</{tool}>"

    def _action(self, parsed: Parsed) -> Block | None:
        """Where thinking is an action, it is one only if nothing else follows it."""
        if parsed.block is None and "think" in self.tools and parsed.ends_in_thought:
            return parsed.thought
        return parsed.block

    @staticmethod
    def _tag_inside(block: Block, rest: str) -> str | None:
        """What may have changed the arguments: any mark of reasoning has become a think tag, and a closer ends them."""
        if f"</{block.tag}>" in rest.partition(f"<{block.tag}>")[0]:
            return block.tag
        return "think" if THINK in block.body else None

    def _example(self, tool: Tool) -> str:
        return self.write(tool.name, tool.example or tool.placeholder)
