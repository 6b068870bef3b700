"""Reasoning in a reply. However a model marks it, it is read as `<think>...</think>`."""

import re

THINK, END_THINK = "<think>", "</think>"

#: Stands for the think tags in a context whose chat template would erase those, and all between them.
THOUGHT, END_THOUGHT = "<thought>", "</thought>"

# Each family's opening and closing marks.
_MARKS = {
    "gpt-oss": (
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>",
        r"<\|end\|><\|start\|>assistant<\|channel\|>final[^<]{0,20}(?:<\|constrain\|>[^<]{0,20})?<\|message\|>",
    ),
    "Mistral": (r"\[THINK\]", r"\[/THINK\]"),
    "Seed": (r"<seed:think>", r"</seed:think>"),
    "Gemma": (r"<\|channel>thought\n?", r"<channel\|>"),
    "Command": (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    "Kimi": (r"◁think▷", r"◁/think▷"),
    "Apertus": (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),
    "OpenThinker": (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
}
_OPENING, _CLOSING = (re.compile("|".join(marks)) for marks in zip(*_MARKS.values(), strict=True))
_ANSWER_MARKS = re.compile(r"^<\|channel\|>final<\|message\|>|<\|return\|>$|<\|(?:START|END)_RESPONSE\|>")
# These could be part of an answer too, so they count only at the start of a line.
_PLAIN_TAGS = re.compile(r"^[ \t]{0,8}<(thought|thinking|reasoning)>(.*?)(?:(</\1>)|\Z)", re.DOTALL | re.MULTILINE)

#: No tool may have one of these names, since its tag would be read as reasoning.
REASONING_TAGS = ("think", "thought", "thinking", "reasoning")


def with_think_tags(reply: str) -> str:
    """A reply with its marks of reasoning replaced by the think tags.

    >>> with_think_tags("[THINK]Up? No.[/THINK]Down")
    '<think>Up? No.</think>Down'
    """
    if re.match(r"analysis[A-Z<]", reply) or (reply.startswith("analysis") and "assistantfinal" in reply):
        # gpt-oss, from a server that left the special tokens out
        reply = THINK + reply.removeprefix("analysis").replace("assistantfinal", END_THINK, 1)
    reply = _CLOSING.sub(END_THINK, _OPENING.sub(THINK, _ANSWER_MARKS.sub("", reply)))
    return _PLAIN_TAGS.sub(lambda block: THINK + block[2] + (END_THINK if block[3] else ""), reply)


def prefilled(prompt: str) -> str:
    """The opening think tag, if a chat template began the reasoning on the model's behalf."""
    last_lines = prompt.rstrip()[-64:]
    return THINK if with_think_tags(last_lines).endswith(THINK) or last_lines.endswith(THOUGHT) else ""


def after_reasoning(reply: str) -> str | None:
    """What follows the last reasoning in a reply. None if that never ended."""
    said = reply.rpartition(END_THINK)[2]
    return None if THINK in said else said


def as_thought(text: str) -> str:
    """`text` with tags that no chat template erases. A model that imitates them is still read as reasoning."""
    return text.replace(THINK, THOUGHT).replace(END_THINK, END_THOUGHT)
