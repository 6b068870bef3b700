"""A scripted player of synthetic questions who remembers nothing: each reply is a function of the context alone.

It never misreads, so whatever it loses, the memory rule and the token budget took from it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

from ragen_tasks.envs.qa.environment import CONCLUSION, SEARCH
from ragen_tasks.episode import Episode, Message
from ragen_tasks.episode.editor import as_note
from ragen_tasks.episode.memory import BRANCH, RETURN, SUMMARY
from ragen_tasks.episode.transcript import unfolded

_NAME = r"[A-Z][a-z]+"
_QUESTION = re.compile(rf"What is the name of ((?:the \w+ of )+)({_NAME})\?")
_FACT = re.compile(rf"The (\w+) of ({_NAME}) is (?:({_NAME})|either ({_NAME}) or ({_NAME}))")
_VERDICT = re.compile(rf"({_NAME}) is (not )?real")
_NOTE = re.compile(rf"({_NAME}): ({_NAME})")  # a question's subject, and its answer
_UNKNOWN = "unknown"
_TURNS_PER_BRANCH = 5  # with its searches for one question, and one to spare


@dataclass
class Progress:
    """How far a context takes one question."""

    subject: str
    is_noted: bool = False  # its answer stands in a reply
    answer: str | None = None
    facts: list[str] = field(default_factory=list)  # those that lead from the subject towards the answer
    query: str = ""  # what to search for next

    @property
    def notes(self) -> list[str]:
        """All of it that a later reply needs."""
        return [f"{self.subject}: {self.answer}"] if self.answer else self.facts


def read(context: Sequence[Message]) -> list[Progress]:
    """The progress of each question of the prompt."""
    context = unfolded(context)
    text = "\n".join(message["content"] or "" for message in context)
    noted = dict(_NOTE.findall(_written(context)))
    is_real = {name: not negation for name, negation in _VERDICT.findall(text)}
    candidates: dict[tuple[str, str], list[str]] = {}
    for relation, subject, *names in _FACT.findall(text):
        candidates[relation, subject] = [name for name in names if name]

    def follow(subject: str, relations: list[str]) -> Progress:
        progress, name = Progress(subject), subject
        for relation in relations:
            names = candidates.get((relation, name), [])
            names = [own for own in names if is_real.get(own)] or [own for own in names if own not in is_real]
            if not names:
                progress.query = f"{relation} of {name}"
                return progress
            if len(names) > 1:
                progress.facts.append(f"The {relation} of {name} is either {names[0]} or {names[1]}")
                progress.query = names[0]
                return progress
            progress.facts.append(f"The {relation} of {name} is {names[0]}")
            name = names[0]
        progress.answer = name
        return progress

    return [
        Progress(subject, True, noted[subject]) if subject in noted else follow(subject, phrase.split()[-2::-3])
        for phrase, subject in _QUESTION.findall(text)
    ]


def best_answer(context: Sequence[Message]) -> str:
    """The final answer that a context supports."""
    return "; ".join(question.answer or _UNKNOWN for question in read(context))


def replies(episode: Episode, restates: bool, rng: Random | None = None, mistakes: float = 0) -> Iterator[str]:
    """Take the questions in order, and note each answer before the next search in the way that the memory offers.

    That is a summary under the stack, a return under `fold`, and a line before the search under `mask`.

    Args:
        episode: The one that it plays.
        restates: Whether each search follows notes of all that has been found.
        rng: For the mistakes.
        mistakes: The probability that it leaves out a summary, or with no stack, that it answers early.
    """
    while True:
        context, write = episode.messages(), episode.format.write
        questions = read(context)
        # Questions before the first that its replies name have been answered, and have left the context.
        written = _written(context)
        first = next((at for at, question in enumerate(questions) if question.subject in written), 0)
        current = next((question for question in questions[first:] if not question.answer), None)
        unnoted = [question for question in questions if question.answer and not question.is_noted]
        is_last_turn = len(episode.transcript.turns) + 1 == episode.max_turns
        per_branch = math.ceil(_TURNS_PER_BRANCH * len(questions) / episode.max_turns)  # questions
        has_stack, errs = SUMMARY in episode.format.tools, rng is not None and rng.random() < mistakes

        # With the space, a name is the same tokens as where it is copied from.
        if episode.asked:
            yield as_note(episode.asked, _notes(questions) or " Nothing yet.")
        elif not current or is_last_turn or SEARCH.name not in episode.format.tools or (errs and not has_stack):
            yield write(CONCLUSION.name, f" {best_answer(context)}")
        elif has_stack and unnoted and not errs:
            yield write(SUMMARY, _notes([*unnoted, current]))
        elif f"<{BRANCH}>" in written and len(unnoted) >= per_branch:
            yield write(RETURN, _notes([*unnoted, current]))
        elif BRANCH in episode.format.tools and f"<{BRANCH}>" not in written and current is not questions[-1]:
            yield write(BRANCH, f" {current.subject}")
        elif episode.memory.keeps_replies:
            yield _notes([*unnoted, current], written) + write(SEARCH.name, f" {current.query}")
        else:
            yield (_notes(questions) if restates else "") + write(SEARCH.name, f" {current.query}")


def _written(context: Sequence[Message]) -> str:
    return "\n".join(message["content"] or "" for message in context if message["role"] == "assistant")


def _notes(questions: Sequence[Progress], written: str = "") -> str:
    return ";".join(f" {note}" for question in questions for note in question.notes if note not in written)
