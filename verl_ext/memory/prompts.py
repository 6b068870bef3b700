"""All that the agent is told."""

from collections.abc import Sequence

from ragen_tasks.episode.text import as_text
from verl_ext.memory.stack import PopRule
from verl_ext.retrieval import Passage

GO_AHEAD = "Go on."
RETRY = "That was no action. Reply with one, such as <search>query</search>."
NO_RESULT = "The search found nothing."

_WHAT_POPS = {
    "stretch": ("your latest search and what followed it", "the steps since your latest plan or summary"),
    "one": ("your latest step", "your latest step"),
}


def opening(question: str, max_turns: int, pop_rule: PopRule) -> str:
    by_backtrack, by_summary = _WHAT_POPS[pop_rule]
    return (
        f"Answer the question in at most {max_turns} replies. Each reply is one action:\n"
        "<plan>steps</plan> notes a plan.\n"
        "<think>reasoning</think> notes a thought.\n"
        "<search>query</search> gets passages.\n"
        f"<backtrack>reason</backtrack> erases {by_backtrack}.\n"
        f"<summary>facts</summary> replaces {by_summary}.\n"
        "<conclusion>answer</conclusion> gives the final answer, in as few words as possible.\n\n"
        f"Question: {as_text(question)}"
    )


def results(passages: Sequence[Passage], max_chars: int) -> str:
    """One line a passage, in at most `max_chars` characters. Only the longest passages are cut."""
    lines = [
        " ".join(as_text(f"[{rank}] {title}: {text}" if title else f"[{rank}] {text}").split())
        for rank, (title, text) in enumerate(passages, start=1)
    ]
    room = max_chars - (len(lines) - 1)
    for done, i in enumerate(sorted(range(len(lines)), key=lambda i: len(lines[i]))):
        share = room // (len(lines) - done)
        if len(lines[i]) > share:
            lines[i] = lines[i][: share - 1] + "…"
        room -= len(lines[i])
    return "\n".join(lines) or NO_RESULT
