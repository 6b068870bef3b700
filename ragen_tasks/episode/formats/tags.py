"""`format: tags`: an action is `<tool>text</tool>`, after any reasoning."""

from collections.abc import Sequence

from ragen_tasks.episode.chat.reasoning import THINK, after_reasoning
from ragen_tasks.episode.formats.base import Format, Reading, up_to
from ragen_tasks.episode.formats.parsing import (
    Block,
    Parsed,
    parse_reply,
    respelt,
    with_last_tag_closed,
    without_empty_pairs,
    without_open_tags,
)
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.transcript import Turn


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
        main, words = self.main_tool, self._words
        listed = [tool for tool in self.tools.values() if tool.description]
        menu = [self._say(words.menu_line, tool) for tool in listed]
        if main.example is not None:
            reasoning = words.strict_reasoning if self._is_strict else words.reasoning
            form = words.moves if main.example else words.moves_without_sample
            lines = [rules, self._say(form, main, reasoning=reasoning if self._think else "")]
            if menu:
                lines += ["Or spend a turn, and none of your actions, on one of these:", *menu]
            return joined("\n", *lines)
        if listed == [main]:
            return self._say(words.only_answer, main, rules=rules, unfinished=rules.removesuffix(".") or "Reply")
        searches = main.name == "search" and "conclusion" in self.tools
        return joined("\n", words.menu.format(rules=rules), *menu, words.search_first if searches else "")

    def request(self, actions: int) -> str:
        request = self._words.request if self._think else self._words.request_without_reasoning
        notes = [f"<{tool.name}>" for tool in self.tools.values() if tool.is_note or tool.schema is not None]
        otherwise = f" Or use one of {', '.join(notes)}." if notes else ""
        return self._say(request, self.main_tool, actions=up_to(actions)) + otherwise

    def reminder(self) -> str:
        no_action = self._words.no_conclusion if "conclusion" in self.tools else self._words.no_action
        return self._say(self._words.no_answer if self.main_tool.is_final else no_action, self.main_tool)

    def fault(self, turn: Turn) -> str:
        said = respelt(turn.reply, self.tags) if self.any_case else turn.reply
        if begun := [tag for tag in self.tags if f"<{tag}>" in said]:
            return super().fault(turn) or self._words.empty_tag.format(tag=begun[0])
        is_game = self.main_tool.example is not None  # elsewhere, the reminder says it
        return super().fault(turn) or (self._say(self._words.no_tag, self.main_tool) if is_game else "")

    def advice(self, turn: Turn, is_last_turn: bool) -> str:
        if is_last_turn and "conclusion" in self.tools:
            return self._words.last_turn_to_conclude
        return super().advice(turn, is_last_turn)

    def mend(self, reply: str, is_whole: bool) -> str:
        """An empty pair is no action, nor is a tag that is only named. The last tag may be left open."""
        if self._is_strict:
            return reply
        needs_text = [tag for tag, tool in self._by_tag.items() if tag != "think" and tool.needs_text]
        text = without_empty_pairs(reply, needs_text, self.any_case)
        if parse_reply(text, self.tags, self.any_case).block:
            return text
        text = respelt(text, self.tags) if self.any_case else text
        described = [tool.description for tool in self.tools.values() if tool.description]
        for mended in (text, with_last_tag_closed(text, self.tags, described) if is_whole else text):
            if parse_reply(mended := without_open_tags(mended, self.tags), self.tags, self.any_case).block:
                return mended
        return reply

    def read(self, reply: str) -> Reading:
        block = self._action(parse_reply(reply, self.tags, self.any_case))
        keep = ("think", *self.tags)
        if block is None:
            bare = (after_reasoning(reply) or "").removeprefix(self._prefill)
            calls = self._calls(self.main_tool, bare) if self._takes_bare_answers else []
            return Reading(self.escape(reply, keep), calls)
        tool = self._by_tag[block.tag]
        if tool.schema is not None and (tag := self._tag_inside(block, reply[block.end :])):
            feedback = f"That call was not carried out: an argument holds the tag {tag}. In JSON, write < as \\u003c."
            return Reading(self.escape(reply, keep), feedback=feedback)
        calls = self._calls(tool, block.body)
        start = block.start if calls and tool.stands_alone else 0
        return Reading(self.escape(reply[start : block.end], keep), calls)

    def write(self, tool: str, *texts: str) -> str:
        if self._takes_bare_answers and tool == self.main_tool.name and self._prefill and "<" not in self._prefill:
            return f"{self._prefill.rstrip()} {self._body(tool, texts).strip()}"
        return f"<{tool}>{self._body(tool, texts)}</{tool}>"

    @property
    def _takes_bare_answers(self) -> bool:
        """They need no tags where the answer is the only action."""
        return self.main_tool.is_final and not self._is_strict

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

    def _say(self, template: str, tool: Tool, **others: str) -> str:
        """A text of the wording about one tool. Of two choices both are shown, since a model copies a lone sample."""
        form = f"<{tool.name}>{tool.example or tool.placeholder}</{tool.name}>"
        shows_both = len(tool.choices) == 2 and tool.example == tool.choices[0]
        samples = " or ".join(self.write(tool.name, choice) for choice in tool.choices) if shows_both else form
        about = {"description": tool.description + tool.argument_notes, "arguments": tool.arguments_in_words}
        return template.format(tag=tool.name, form=form, samples=samples, **about, **others)
