"""A scripted player who knows a question's answer and its evidence."""

from collections.abc import Iterator
from random import Random
from textwrap import shorten

from ragen_tasks.envs.qa.environment import CONCLUSION, SEARCH
from ragen_tasks.envs.qa.evidence import support_recall
from ragen_tasks.envs.qa.results import shown_passages
from ragen_tasks.episode import Episode, Instance
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY
from ragen_tasks.retrieval import Passage

#: How often a teacher that has turns to spare sums up a finding.
SUMMARY_RATE = 0.5
_SUMMARY_CHARS = 300


class QuestionTeacher:
    """With the probability `mistakes`, it gives a finding as the final answer."""

    def __init__(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> None:
        self._episode, self._instance, self._rng, self._mistakes = episode, instance, rng, mistakes
        self._findings: list[str] = []

    def replies(self) -> Iterator[str]:
        """Each is asked for once the last has been played."""
        if SEARCH.name in self._episode.format.tools:
            yield from self._follow_path() if "path" in self._instance else self._gather_evidence()
        yield self._write(CONCLUSION.name, self._instance["answers"][0])

    def _write(self, tool: str, text: str) -> str:
        syntax = self._episode.format
        notes = "".join(f"{finding}\n" for finding in self._findings) if self._episode.memory.needs_notes else ""
        # With the space, a word is the same tokens as where it is copied from.
        return syntax.escape(notes) + syntax.write(tool, f" {syntax.escape(text)}")

    def _follow_path(self) -> Iterator[str]:
        """A made-up world's relations. Of two names it checks the first, and backtracks if that is the false one."""
        path = self._instance["path"]
        for number, hop in enumerate(path, 1):
            needed = sum(1 + bool(later["dead_end"]) for later in path[number:]) + 1
            fact = f"The {hop['relation']} of {hop['subject']} is"
            yield self._write(SEARCH.name, f"{hop['relation']} of {hop['subject']}")
            is_false = hop["dead_end"] and any(
                text.startswith(f"{fact} either {hop['dead_end']}") for _, text in self._instance["passages"]
            )
            named_first = hop["dead_end"] if is_false else hop["target"]
            yield from self._perhaps_hurry(named_first)
            if hop["dead_end"]:
                yield self._write(SEARCH.name, named_first)
                if is_false and self._can_spare(needed):
                    yield self._write(BACKTRACK, f"{named_first} is not real")
            self._findings.append(f"{fact} {hop['target']}.")
            if number < len(path) and self._can_spare(needed) and self._rng.random() < SUMMARY_RATE:
                yield self._write(SUMMARY, self._findings[-1])

    def _gather_evidence(self) -> Iterator[str]:
        """Search for each supporting passage. Sum up one that is found, and backtrack from a search that misses."""
        question = self._instance["question"]
        supporting = [Passage(*passage) for passage in self._instance.get("supporting", ())]
        if not supporting:
            yield self._write(SEARCH.name, question)
        # One that the question names comes first: the others' titles are found only in those.
        supporting.sort(key=lambda passage: passage.title.casefold() not in question.casefold())
        for number, passage in enumerate(supporting, 1):
            needed = len(supporting) - number + 1
            queries = [query for query in (passage.title, f"{passage.title} {question}".strip()) if query]
            for query in queries:
                yield self._write(SEARCH.name, query)
                [search] = self._episode.transcript.turns[-1].calls
                found = support_recall([passage], shown_passages(search))
                if found or query == queries[-1] or not self._can_spare(needed + 1):
                    break
                yield self._write(BACKTRACK, f"nothing on {passage.title}")
            if found and passage.text:
                self._findings.append(shorten(passage.text, _SUMMARY_CHARS, placeholder=""))
            if number < len(supporting):
                yield from self._perhaps_hurry(passage.title or question)
                if found and passage.text and self._can_spare(needed) and self._rng.random() < SUMMARY_RATE:
                    yield self._write(SUMMARY, self._findings[-1])

    def _perhaps_hurry(self, answer: str) -> Iterator[str]:
        if self._rng.random() < self._mistakes:
            yield self._write(CONCLUSION.name, answer)

    def _can_spare(self, needed: int) -> bool:
        """Whether there is a turn for a pop, beside the `needed` ones."""
        left = self._episode.max_turns - len(self._episode.transcript.turns)
        return SUMMARY in self._episode.format.tools and left > needed
