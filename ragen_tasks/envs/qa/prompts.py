"""All that the agent is told."""

import re
from collections.abc import Collection, Sequence

from ragen_tasks.envs.qa.stack import Action, PopRule
from ragen_tasks.episode.text import as_text
from ragen_tasks.retrieval import Passage

GO_AHEAD = "Go on."
RETRY = "That was no action. Reply with one, such as <search>query</search>."
RETRY_CONCLUSION = "That was no answer. Reply with <conclusion>answer</conclusion>."
NO_RESULT = "The search found nothing."

_WHAT_POPS = {
    "stretch": ("your latest search and what followed it", "the steps since your latest plan or summary"),
    "one": ("your latest step", "your latest step"),
}
_HALF_A_TAG = re.compile(r"&(?:lt;[^\s>]{,49}|#91;[^\s\]]{,49}|lt?|#9?1?)?$")  # as `as_text` escapes one


def opening(question: str, max_turns: int, pop_rule: PopRule, actions: Collection[Action]) -> str:
    by_backtrack, by_summary = _WHAT_POPS[pop_rule]
    lines = {
        Action.PLAN: "<plan>steps</plan> notes a plan.",
        Action.THINK: "<think>reasoning</think> notes a thought.",
        Action.SEARCH: "<search>query</search> gets passages.",
        Action.BACKTRACK: f"<backtrack>reason</backtrack> erases {by_backtrack}.",
        Action.SUMMARY: f"<summary>facts</summary> replaces {by_summary}.",
        Action.CONCLUSION: "<conclusion>answer</conclusion> gives the final answer, in as few words as possible.",
    }
    menu = "".join(f"{line}\n" for action, line in lines.items() if action in actions)
    return (
        f"Answer the question in at most {max_turns} replies. Each reply is one action:\n{menu}\n"
        f"Question: {as_text(question)}"
    )


def baseline_opening(question: str, passages: str | None) -> str:
    """For a model that cannot search. `passages` is what `results` gave, if it gets any."""
    given = "" if passages is None else f"Passages that may help:\n{passages}\n\n"
    return (
        f"{given}Answer the question in as few words as possible, in this form: <conclusion>answer</conclusion>\n\n"
        f"Question: {as_text(question)}"
    )


def short_opening(question: str, passages: str | None) -> str:
    return "\n".join(filter(None, [passages, as_text(question)]))


def results(passages: Sequence[Passage], max_chars: int) -> str:
    """One line a passage, in at most `max_chars` characters. Only the longest passages are cut, and not in a tag."""
    lines = [
        " ".join(as_text(f"[{rank}] {title}: {text}" if title else f"[{rank}] {text}").split())
        for rank, (title, text) in enumerate(passages, start=1)
    ]
    room = max_chars - (len(lines) - 1)
    for done, i in enumerate(sorted(range(len(lines)), key=lambda i: len(lines[i]))):
        share = room // (len(lines) - done)
        if len(lines[i]) > share:
            lines[i] = _HALF_A_TAG.sub("", lines[i][: share - 1]) + "…"
        room -= len(lines[i])
    return "\n".join(lines) or NO_RESULT
