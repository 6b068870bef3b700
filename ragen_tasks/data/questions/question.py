"""A question, and several as one, as in MEM1's multi-objective question answering (Zhou et al., 2025)."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from ragen_tasks.data.passages import Passage

#: Between the answers to joined questions.
SEPARATOR = re.compile("[;\uff1b]")
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")


@dataclass(frozen=True)
class Hop:
    """One step from a synthetic question towards its answer."""

    subject: str
    relation: str
    target: str
    dead_end: str | None  # a false name that the passage offers beside the target


@dataclass(frozen=True)
class Question:
    """What a question task's instance holds. It is stored, hashed and shown to users' code `as_instance`."""

    row: dict[str, Any] | None = field(default=None, kw_only=True)  # its file's other columns
    id: str
    text: Annotated[str, Field(alias="question")]
    answers: list[str]  # any of them is right
    objectives: list["Question"] = field(default_factory=list)  # the questions that it joins
    system: str | None = None  # the messages of a verl file
    prompt: str | None = None
    source: str | None = None  # its data set, in a file that mixes several
    supporting: list[Passage] = field(default_factory=list)  # with no text where the file names only the title
    pool: str | None = None  # the question file whose passages are its corpus
    path: list[Hop] = field(default_factory=list)  # of a synthetic question
    passages: list[Passage] = field(default_factory=list)  # the corpus of a synthetic question

    @staticmethod
    def of(instance: Mapping[str, Any]) -> "Question":
        return _JSON.validate_python(instance)

    def as_instance(self) -> dict[str, Any]:
        """Plain JSON, without the keys that do not apply."""
        return _JSON.dump_python(self, mode="json", by_alias=True, exclude_defaults=True)

    @property
    def is_synthetic(self) -> bool:
        return bool(self.passages)

    @property
    def parts(self) -> list["Question"]:
        """The questions that it joins, or itself alone."""
        return self.objectives or [self]


_JSON = TypeAdapter(Question)


def joined(questions: Sequence[Question]) -> Question:
    """One question that asks them all. Their passages are pooled.

    >>> both = joined([Question("1", "Who", ["Ada", "Lovelace"]), Question("2", "When?", ["1843"])])
    >>> both.text, both.answers
    ('Who?; When?', ['Ada; 1843'])
    """
    first, last = questions[0], questions[-1]
    return Question(
        id=first.id if len(questions) == 1 else f"{first.id}..{last.id}",
        text="; ".join(own.text if own.text.endswith(_QUESTION_MARKS) else f"{own.text}?" for own in questions),
        answers=["; ".join(SEPARATOR.sub(" ", own.answers[0]) for own in questions)],
        row=None if first.is_synthetic else {},
        source=first.source if all(own.source == first.source for own in questions) else None,
        supporting=_each_once(own.supporting for own in questions),
        pool=first.pool,
        passages=_each_once(own.passages for own in questions),
        objectives=[replace(own, passages=[]) for own in questions],
    )


def _each_once(lists: Iterable[list[Passage]]) -> list[Passage]:
    return list(dict.fromkeys(passage for passages in lists for passage in passages))
