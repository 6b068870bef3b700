"""What the model is shown of a search, and how much of the evidence that is."""

import html
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ragen_tasks.episode import ToolCall
from ragen_tasks.retrieval import Passage

NO_RESULT = "The search found nothing."
TRUNCATED = "…"  # ends a passage of which only the start is shown


class SearchResult(NamedTuple):
    """The text of an observation, and as much of each passage as stands in it."""

    text: str
    passages: list[Passage]


def search_result(passages: Sequence[Passage], max_chars: int) -> SearchResult:
    """One line a passage, in at most `max_chars` characters. Only the longest passages are truncated."""
    tidy = [Passage(" ".join(title.split()), " ".join(text.split())) for title, text in passages]
    ranks = [f"[{rank}] " for rank in range(1, len(tidy) + 1)]
    heads = [f"{rank}{passage.title}: " if passage.title else rank for rank, passage in zip(ranks, tidy, strict=True)]
    lines = [f"{head}{passage.text}".rstrip() for head, passage in zip(heads, tidy, strict=True)]
    room = max_chars - (len(lines) - 1)
    shortest_first = sorted(range(len(lines)), key=lambda i: len(lines[i]))
    for done, i in enumerate(shortest_first):
        share = room // (len(lines) - done)
        if len(lines[i]) > share:
            kept = lines[i][: share - 1]
            tidy[i] = Passage(kept[len(ranks[i]) :][: len(tidy[i].title)], kept[len(heads[i]) :] + TRUNCATED)
            lines[i] = kept + TRUNCATED
        room -= len(lines[i])
    return SearchResult("\n".join(lines) or NO_RESULT, tidy)


def search_r1_result(passages: Sequence[Passage]) -> SearchResult:
    """The passages in full, as Search-R1 prints those of wiki-18, whose titles are in quotes."""
    lines = [f'Doc {rank}(Title: "{title}") {text}' for rank, (title, text) in enumerate(passages, start=1)]
    return SearchResult("\n".join(lines).strip(), list(passages))


def shown_passages(call: ToolCall) -> list[Passage]:
    """The passages of a recorded search, as far as the model saw them."""
    pairs: list[list[str]] = call.data.get("passages", [])  # type: ignore[assignment]
    return [Passage(*pair) for pair in pairs]


def support_recall(supporting: Sequence[Passage], found: Iterable[Passage]) -> float:
    """The share of the supporting passages that are among those found."""
    found = set(found)
    return sum(any(_same(gold, passage) for passage in found) for gold in supporting) / len(supporting)


def _same(gold: Passage, found: Passage) -> bool:
    """An article has many passages, and each corpus cuts it in its own way. So the title must be the same, and half
    the word pairs of the shorter text must stand in the other. Being truncated makes no text the shorter one."""
    if _words(gold.title) != _words(found.title):
        return False
    wanted, shown = (set(pairwise(["", *_words(passage.text)])) for passage in (gold, found))
    needed = len(wanted) if found.text.endswith(TRUNCATED) else min(len(wanted), len(shown))
    return 2 * len(wanted & shown) >= needed


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", html.unescape(text)).casefold())
