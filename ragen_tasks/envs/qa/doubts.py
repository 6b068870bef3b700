"""Signs that a question file means something other than what was read."""

import datetime
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from ragen_tasks.envs.qa.answers import answers_in, unprinted
from ragen_tasks.envs.qa.columns import Answers, Cells, ColumnSettings
from ragen_tasks.errors import InputError
from ragen_tasks.utils.tables import column_key

#: What may join answers, and the share of the rows that must hold it. Honest answers have commas, and seldom bars.
_SEPARATORS = {
    **dict.fromkeys(("||", "|", "##", "\t"), 0.0),
    **{"\n": 0.01, ";": 0.03, "\N{FULLWIDTH SEMICOLON}": 0.03, " / ": 0.05, " or ": 0.1, ", ": 0.4, ",": 0.1},
}
_LIKE_ANSWERS = re.compile(r"answer|alias|groundtruth|^(gold|targets?|reference|unnamed[2-9])$|altern|accept|synonym")
_ABOUT_ANSWERS = re.compile(r"(type|start|end|ids?|idx|able|count|score|urls?|sources?)$|^[so]aliases$|^(has|num)")
_VAGUE = ("prompt", "problem", "user_input", "instruction", "input")  # each may hold only a part of the question
_OPTIONS = ("choices", "options", "option_a", "b")


class Doubts:
    """Counts the rows that show each sign, and then names the setting that settles it."""

    def __init__(self, settings: ColumnSettings) -> None:
        self._settings = settings
        self._rows = 0
        self._separators: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._signs: Counter[str] = Counter()
        self._absent = set(settings.answer_columns)

    def note(self, cells: Cells, question_column: str, answers: Answers) -> None:
        """Look at a row that was read."""
        self._rows += 1
        self._absent = {name for name in self._absent if not cells.has(name)}
        if len(answers.texts) == 1 and not self._settings.answer_separator:
            text = re.sub(r", (?=\d{4}$)|,(?=\d)", " ", answers.texts[0])  # in a date or a number
            if separator := next((mark for mark in _SEPARATORS if mark in text), None):
                self._separators[separator] += 1
                self._examples.setdefault(separator, answers.texts[0])
        self._signs.update(self._signs_in(cells, question_column, answers))

    def warnings(self, path: Path) -> Iterator[str]:
        """One for each sign that enough rows show."""
        if self._absent:
            raise InputError(f"{path} has no column {min(self._absent)!r}. Correct env.answer_column.")
        for separator, count in self._separators.items():
            if count > _SEPARATORS[separator] * self._rows:
                yield (
                    f"{path}: {count} of {self._rows} answers hold {separator!r}, as "
                    f"{self._examples[separator]!r:.100} does. Each is read as one answer. If any of its parts is "
                    f"right, set env.answer_separator to {separator!r}."
                )
        for sign, count in self._signs.items():
            yield f"{path}: in {count} of {self._rows} rows, {sign}"

    def _signs_in(self, cells: Cells, question_column: str, answers: Answers) -> Iterator[str]:
        if not self._settings.answer_column:
            used = {column_key(name) for name in answers.columns}
            for name, value in _answer_like(cells):
                if column_key(name) not in used and _has_other_answers(value, answers.texts):
                    yield (
                        f"{name!r} looks like answers, and only {answers.columns} is read. "
                        "Set env.answer_column to the right column, or to a list of them."
                    )
        is_guess = not self._settings.question_column and question_column in _VAGUE
        if is_guess and (other := cells.first(name for name in _VAGUE if name != question_column)):
            yield f"the question is {question_column!r}, and {other!r} is not shown. Set env.question_column."
        if not self._settings.answer_separator and re.fullmatch(r"\[[^'\"]*,[^'\"]*\]", answers.texts[0][:500]):
            yield "a list without quotes is read as one answer. If any item is right, set env.answer_separator to ','."
        if options := cells.first(_OPTIONS):
            yield f"{options!r} looks like options, which the model sees only if `prompt_template` shows them."
        if any(_lost_its_format(cells.get(name)) for name in answers.columns):
            yield "the answer is a number or date that has lost its format, so that 25% is 0.25. Store it as text."


def _answer_like(cells: Cells) -> Iterator[tuple[str, Any]]:
    fields = dict(cells.row)
    if isinstance(extra := unprinted(cells.get("extra_info")), Mapping):
        fields |= {f"extra_info.{name}": value for name, value in extra.items() if isinstance(value, list)}
    for name, value in fields.items():
        if _sounds_like_answers(name):
            yield name, value


@lru_cache(maxsize=4096)
def _sounds_like_answers(name: str) -> bool:
    key = column_key(name)
    return bool(_LIKE_ANSWERS.search(key)) and not _ABOUT_ANSWERS.search(key)


def _has_other_answers(value: Any, known: list[str]) -> bool:
    try:
        return not set(answers_in(value)) <= set(known)
    except InputError:
        return False


def _lost_its_format(value: Any) -> bool:
    return isinstance(value, datetime.date | datetime.time) or (isinstance(value, float) and 0 < abs(value) < 1)
