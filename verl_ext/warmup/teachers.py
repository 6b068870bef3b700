"""Scripted players that know the solution. Each gives its next reply once the last one has been played."""

import random
from collections.abc import Iterator
from textwrap import shorten

from ragen_tasks.envs.games.task import GameEpisode, GameTask, reply_with
from ragen_tasks.envs.qa.episode import RagEpisode
from ragen_tasks.envs.qa.evidence import support_recall
from ragen_tasks.envs.qa.stack import Action
from ragen_tasks.envs.qa.task import RagTask
from ragen_tasks.episode import Episode, Instance, Task
from ragen_tasks.episode.text import as_text
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Passage

#: How often a teacher that has turns to spare sums up a finding.
SUMMARY_RATE = 0.5
_SUMMARY_CHARS = 300


def teach(task: Task, episode: Episode, instance: Instance, rng: random.Random, mistakes: float) -> Iterator[str]:
    """With the chance `mistakes`, a game's turn is random actions, and a finding is given as the final answer."""
    if isinstance(task, GameTask) and isinstance(episode, GameEpisode):
        return _play_game(task, episode, instance, rng, mistakes)
    if isinstance(task, RagTask) and isinstance(episode, RagEpisode):
        return _QuestionTeacher(task, episode, rng, mistakes).replies()
    raise InputError(f"{episode.transcript.task} has no teacher.")


def _play_game(
    task: GameTask, episode: GameEpisode, instance: Instance, rng: random.Random, mistakes: float
) -> Iterator[str]:
    if mistakes and not episode.words:
        raise InputError(f"{task.spec.task} lists no actions to draw mistakes from. Leave --mistakes out.")
    most = task.spec.max_actions_per_turn
    while True:
        if episode.words and rng.random() < mistakes:
            yield reply_with(rng.choices(episode.words.words, k=rng.randint(1, most)))
        elif plan := task.plan(episode, instance):
            yield reply_with(plan[:most])
        else:
            return


def _write(action: Action, body: str) -> str:
    # With the space, a word is the same tokens as where it is copied from.
    return f"<{action.value}> {as_text(body)}</{action.value}>"


class _QuestionTeacher:
    def __init__(self, task: RagTask, episode: RagEpisode, rng: random.Random, mistakes: float) -> None:
        self._episode, self._instance, self._rng, self._mistakes = episode, episode.instance, rng, mistakes
        self._actions = task.spec.env.actions

    def replies(self) -> Iterator[str]:
        if Action.SEARCH in self._actions:
            yield from self._follow_path() if "path" in self._instance else self._gather_evidence()
        yield _write(Action.CONCLUSION, self._instance["answers"][0])

    def _follow_path(self) -> Iterator[str]:
        """A made-up world's relations. Of two names it checks the first, and backtracks if that is the false one."""
        path = self._instance["path"]
        for number, hop in enumerate(path, 1):
            needed = sum(1 + bool(later["dead_end"]) for later in path[number:]) + 1
            fact = f"The {hop['relation']} of {hop['subject']} is"
            yield _write(Action.SEARCH, f"{hop['relation']} of {hop['subject']}")
            is_false = hop["dead_end"] and any(
                text.startswith(f"{fact} either {hop['dead_end']}") for _, text in self._instance["passages"]
            )
            named_first = hop["dead_end"] if is_false else hop["target"]
            yield from self._perhaps_hurry(named_first)
            if hop["dead_end"]:
                yield _write(Action.SEARCH, named_first)
                if is_false and self._can_spare(needed):
                    yield _write(Action.BACKTRACK, f"{named_first} is not real")
            if number < len(path) and self._can_spare(needed) and self._rng.random() < SUMMARY_RATE:
                yield _write(Action.SUMMARY, f"{fact} {hop['target']}.")

    def _gather_evidence(self) -> Iterator[str]:
        """Search for each supporting passage. Sum up one that is found, and backtrack from a search that misses."""
        question = self._instance["question"]
        supporting = [Passage(*passage) for passage in self._instance.get("supporting", ())]
        if not supporting:
            yield _write(Action.SEARCH, question)
        # One that the question names comes first: the others' titles are found only in those.
        supporting.sort(key=lambda passage: passage.title.casefold() not in question.casefold())
        for number, passage in enumerate(supporting, 1):
            needed = len(supporting) - number + 1
            queries = [query for query in (passage.title, f"{passage.title} {question}".strip()) if query]
            for query in queries:
                yield _write(Action.SEARCH, query)
                found = support_recall([passage], self._episode.shown[len(self._episode.transcript.turns) - 1])
                if found or query == queries[-1] or not self._can_spare(needed + 1):
                    break
                yield _write(Action.BACKTRACK, f"nothing on {passage.title}")
            if number < len(supporting):
                yield from self._perhaps_hurry(passage.title or question)
                if found and passage.text and self._can_spare(needed) and self._rng.random() < SUMMARY_RATE:
                    yield _write(Action.SUMMARY, shorten(passage.text, _SUMMARY_CHARS, placeholder=""))

    def _perhaps_hurry(self, answer: str) -> Iterator[str]:
        if self._rng.random() < self._mistakes:
            yield _write(Action.CONCLUSION, answer)

    def _can_spare(self, needed: int) -> bool:
        """Whether there is a turn for a pop, beside the `needed` ones."""
        left = self._episode.max_turns - len(self._episode.transcript.turns)
        return Action.SUMMARY in self._actions and left > needed
