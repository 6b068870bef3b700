"""Finding the action in a reply, in time linear in its length."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ragen_tasks.episode.chat.reasoning import END_THINK, THINK


class Block(NamedTuple):
    """`<tag>body</tag>`, which is `reply[start:end]`."""

    tag: str
    body: str
    start: int
    end: int


class Parsed(NamedTuple):
    """At most one of the two blocks is set."""

    block: Block | None = None  # the first action outside reasoning
    thought: Block | None = None  # the first think block, when no action follows it
    ends_in_thought: bool = False  # nothing but more reasoning follows that block


def respelt(text: str, tags: Sequence[str]) -> str:
    """`text` with each of these tags in the letter case that is given. Every character keeps its place.

    >>> respelt("<SEARCH>Oslo</Search>", ["search"])
    '<search>Oslo</search>'
    """
    spellings = {tag.lower(): tag for tag in tags} | {tag: tag for tag in tags}

    def respell(found: re.Match[str]) -> str:
        slash, name = found.groups()
        return f"<{slash}{spellings.get(name) or spellings[name.lower()]}>"

    return re.sub(f"<(/?)({'|'.join(map(re.escape, tags))})>", respell, text, flags=re.IGNORECASE | re.ASCII)


def parse_reply(reply: str, tags: Sequence[str], any_case: bool = False) -> Parsed:
    """Read a reply from the left, up to the end of its first action.

    Reasoning may be missing, and so may its opening tag. A tag inside reasoning, finished or not, is no action.

    >>> parse_reply("<answer>Up</answer>? No.</think> <answer>Down</answer> Done!", ["answer"]).block.body
    'Down'
    """
    thought, at, has_prose = None, 0, False
    written, reply = reply, respelt(reply, ["think", *tags]) if any_case else reply
    closed = reply.find(END_THINK)
    if closed >= 0 and THINK not in reply[:closed]:
        at = closed + len(END_THINK)
        thought = Block("think", written[:closed].strip(), 0, at)

    opening_tag = re.compile(f"<(think|{'|'.join(map(re.escape, tags))})>")
    while opened := opening_tag.search(reply, at):
        tag = opened[1]
        closed = reply.find(f"</{tag}>", opened.end())
        if closed < 0:
            return Parsed()
        start = reply.rindex(opened[0], opened.start(), closed)  # prose may name the tag before using it
        if thought and reply[at : opened.start()].strip():
            has_prose = True
        at = closed + len(f"</{tag}>")
        block = Block(tag, written[start + len(opened[0]) : closed].strip(), start, at)
        if tag != "think":
            return Parsed(block=block)
        thought = thought or block
    return Parsed(thought=thought, ends_in_thought=not (has_prose or reply[at:].strip()))


def without_empty_pairs(reply: str, tags: Sequence[str], any_case: bool = False) -> str:
    """A reply less any `<tag></tag>`.

    >>> without_empty_pairs("Use <answer> </answer>: <answer>Up</answer>", ["answer"])
    'Use : <answer>Up</answer>'
    """
    return re.sub(rf"<({'|'.join(map(re.escape, tags))})>\s*</\1>", "", reply, flags=re.I if any_case else 0)


def with_last_tag_closed(reply: str, tags: Sequence[str], descriptions: Sequence[str] = ()) -> str:
    """A reply whose last tag holds all that follows it, less a misspelt closing tag.

    A tag that is only named, as a prompt names it before one of its `descriptions`, stays open.

    >>> with_last_tag_closed("<search>Oslo</search", ["search"])
    '<search>Oslo</search>'
    >>> with_last_tag_closed("Reply inside <search> tags.", ["search"])
    'Reply inside <search> tags.'
    """
    text = re.sub(rf"</\w*>?\Z|<(?:{'|'.join(map(re.escape, tags))})>\Z", "", reply.rstrip())
    tag = max(tags, key=lambda tag: text.rfind(f"<{tag}>"))
    _, opened, body = text.rpartition(f"<{tag}>")
    is_named = re.match(r"\s*$| tags?\b|[,.](\s|$)", body) or body.lstrip().startswith(tuple(descriptions))
    return f"{text}</{tag}>" if opened and not is_named else reply


def without_open_tags(reply: str, tags: Sequence[str]) -> str:
    """A reply in which a tag that is never closed is a plain word.

    >>> without_open_tags("No <search> is needed. <answer>Oslo</answer>", ["search", "answer"])
    'No search is needed. <answer>Oslo</answer>'
    """
    for tag in tags:
        before, closing, after = reply.rpartition(f"</{tag}>")
        reply = before + closing + after.replace(f"<{tag}>", tag)
    return reply
