"""Finding the action in a reply, in time linear in its length."""

import re
from collections.abc import Sequence
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"


class Block(NamedTuple):
    """`<tag>body</tag>`, which is `reply[start:end]`."""

    tag: str
    body: str
    start: int
    end: int


class Parsed(NamedTuple):
    """At most one of the two is set; neither, for a malformed reply."""

    block: Block | None = None  # the first action outside reasoning
    thought: Block | None = None  # the first think block, when no action follows it


def parse_reply(reply: str, tags: Sequence[str]) -> Parsed:
    """Read a reply from the left, up to the end of its first action.

    Reasoning may be missing, and so may its opening tag. A tag inside reasoning, finished or not, is no action.

    >>> parse_reply("<answer>Up</answer>? No.</think> <answer>Down</answer> Done!", ["answer"]).block.body
    'Down'
    """
    thought, at = None, 0
    closed = reply.find(END_THINK)
    if closed >= 0 and THINK not in reply[:closed]:
        at = closed + len(END_THINK)
        thought = Block("think", reply[:closed].strip(), 0, at)

    opening_tag = re.compile(f"<(think|{'|'.join(tags)})>")
    while opened := opening_tag.search(reply, at):
        tag = opened[1]
        closed = reply.find(f"</{tag}>", opened.end())
        if closed < 0:
            return Parsed()
        start = reply.rindex(opened[0], opened.start(), closed)  # prose may name the tag before using it
        at = closed + len(f"</{tag}>")
        block = Block(tag, reply[start + len(opened[0]) : closed].strip(), start, at)
        if tag != "think":
            return Parsed(block=block)
        thought = thought or block
    return Parsed(thought=thought)


def prefilled(prompt: str) -> str:
    """The opening think tag, if a chat template wrote it on the model's behalf. The reply continues it."""
    return THINK if prompt.rstrip().endswith(THINK) else ""
