"""`format: search_r1`: the protocol of Search-R1 (Jin et al., 2025)."""

from collections.abc import Iterator, Sequence

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.episode.formats.base import Reading
from ragen_tasks.episode.formats.parsing import Block
from ragen_tasks.episode.formats.running import RunningTextFormat
from ragen_tasks.episode.tool import Tool
from ragen_tasks.errors import InputError

SEARCH, ANSWER, INFORMATION = "search", "answer", "information"
_ALL_TAGS = ("think", SEARCH, ANSWER, INFORMATION)


class SearchR1Format(RunningTextFormat):
    """A reply ends after its first `</search>` or, if it has none, after its first `</answer>`.

    The first complete block is the action, even inside reasoning, and even if it is empty. If that is an answer, the
    reply's last answer is the one that counts.
    """

    tags = (SEARCH, ANSWER)
    stops = (f"</{SEARCH}>",)
    max_observation_tokens = 500

    def __init__(self, tools: Sequence[Tool], think: bool = False, escape_every_tag: bool = False) -> None:
        super().__init__([tool for tool in tools if not tool.is_note], think, escape_every_tag)
        self._by_tag = {ANSWER if tool.is_final else tool.name: tool for tool in self.tools.values()}
        if self._by_tag.keys() != {SEARCH, ANSWER}:
            raise InputError(
                f"`format: search_r1` has a search and an answer, and this task has: {', '.join(self._by_tag)}. "
                "Set `format: tags`."
            )

    def explain(self, rules: str) -> str:
        return (
            f"{rules} Begin each step with your reasoning, between <think> and </think>. To look something up, write "
            "<search> query </search>, and passages will follow between <information> and </information>. "
            "Once you know enough, write <answer> answer </answer>, in as few words as possible."
        ).lstrip()

    def adopt(self, prompt: str, system: str | None) -> str | None:
        explains_the_tags = all(f"</{tag}>" in f"{system} {prompt}" for tag in self.tags)
        return without_markers(prompt, keep=_ALL_TAGS) if explains_the_tags else None

    def reminder(self) -> str:
        return (
            "That was no action. A query goes between <search> and </search>, "
            "and my final answer between <answer> and </answer>. I will go on."
        )

    def as_observation(self, text: str, is_result: bool) -> str:
        return f"\n\n<{INFORMATION}>{text}</{INFORMATION}>\n\n" if is_result else f"\n{text}\n"

    def end_of(self, reply: str) -> int | None:
        for closing in (f"</{SEARCH}>", f"</{ANSWER}>"):
            if closing in reply:
                return reply.index(closing) + len(closing)
        return None

    def read(self, reply: str) -> Reading:
        reply = reply[: self.end_of(reply)]
        kept = without_markers(reply, keep=_ALL_TAGS)
        blocks = sorted([*_blocks(reply, SEARCH), *_blocks(reply, ANSWER)], key=lambda block: block.start)
        if not blocks:
            return Reading(kept)
        action = [block for block in blocks if block.tag == blocks[0].tag][-1]
        return Reading(kept, [self._by_tag[action.tag].call(action.body)])

    def write(self, tool: str, *texts: str) -> str:
        tag = ANSWER if self.tools[tool].is_final else tool
        return f"<{tag}> {' '.join(texts).strip()} </{tag}>"

    def escape(self, text: str, keep: Sequence[str] = ()) -> str:
        return without_markers(text, _ALL_TAGS, keep)


def _blocks(reply: str, tag: str) -> Iterator[Block]:
    """From each opening tag that is not inside a block, to the next closing one."""
    opening, closing, end = f"<{tag}>", f"</{tag}>", 0
    while (start := reply.find(opening, end)) >= 0 and (closed := reply.find(closing, start)) >= 0:
        end = closed + len(closing)
        yield Block(tag, reply[start + len(opening) : closed].strip(), start, end)
