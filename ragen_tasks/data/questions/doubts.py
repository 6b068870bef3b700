"""Signs that a question file means something other than what was read."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from ragen_tasks.data.questions.answers import answers_in, unprinted
from ragen_tasks.data.questions.columns import Answers, Cells, ColumnSettings
from ragen_tasks.data.tables import WorkbookNumber, column_key
from ragen_tasks.errors import InputError

#: What may join answers, and the share of the rows that must hold it. Honest answers have commas, and seldom bars.
_SEPARATORS = {
    **dict.fromkeys(("||", "|", "##", "\t"), 0.0),
    **{"\n": 0.01, ";": 0.03, "\N{FULLWIDTH SEMICOLON}": 0.03, " / ": 0.05, " or ": 0.1, ", ": 0.4, ",": 0.1},
}
_LIKE_ANSWERS = re.compile(r"answer|alias|groundtruth|^(gold|targets?|reference|unnamed[2-9])$|altern|accept|synonym")
_ABOUT_ANSWERS = re.compile(r"(type|start|end|ids?|idx|able|count|score|urls?|sources?)$|^[so]aliases$|^(has|num)")
_VAGUE = ("prompt", "problem", "user_input", "instruction", "input")  # each may hold only a part of the question
_OPTIONS = ("choices", "options", "option_a", "b")

SETTLING = tuple(ColumnSettings.model_fields)
_LOST_FORMAT = (
    "the answer is a fraction, which the workbook may show as a percentage. Store it as text, or set "
    "env.answer_column to take it as it is."
)
_OR_WHOLE = "If each cell is one answer, set it to false."


class Doubts:
    """Counts the rows that show each sign, and then names the setting that settles it.

    Args:
        settings: The user's.
        settled: The names of those that need not be asked for.
    """

    def __init__(self, settings: ColumnSettings, settled: Collection[str] = ()) -> None:
        self._open = {name for name in SETTLING if getattr(settings, name) is None and name not in settled}
        self._rows = 0
        self._separators: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._signs: Counter[str] = Counter()
        self._absent = set(settings.answer_columns)

    def note(self, cells: Cells, question_column: str, answers: Answers) -> None:
        """Look at a row that was read."""
        self._rows += 1
        self._absent = {name for name in self._absent if not cells.has(name)}
        if len(answers.texts) == 1 and "answer_separator" in self._open:
            text = re.sub(r", (?=\d{4}$)|,(?=\d)", " ", answers.texts[0])  # in a date or a number
            if separator := next((mark for mark in _SEPARATORS if mark in text), None):
                self._separators[separator] += 1
                self._examples.setdefault(separator, answers.texts[0])
        self._signs.update(self._signs_in(cells, question_column, answers))

    def check(self, path: Path) -> None:
        """Refuse a file in which enough rows show a sign."""
        if self._absent:
            raise InputError(f"{path} has no column {min(self._absent)!r}. Correct env.answer_column.")
        found = [
            f"{path}: {count} of {self._rows} answers hold {separator!r}, as {self._examples[separator]!r:.100} does. "
            f"If any of its parts is right, set env.answer_separator to {separator!r}. {_OR_WHOLE}"
            for separator, count in self._separators.items()
            if count > _SEPARATORS[separator] * self._rows
        ]
        found += [f"{path}: in {count} of {self._rows} rows, {sign}" for sign, count in self._signs.items()]
        if found:
            raise InputError("\n".join(found))

    def _signs_in(self, cells: Cells, question_column: str, answers: Answers) -> Iterator[str]:
        if "answer_column" in self._open:
            if any(_is_fraction(cells.get(name)) for name in answers.columns):
                yield _LOST_FORMAT
            used = {column_key(name) for name in answers.columns}
            for name, value in _answer_like(cells):
                if column_key(name) not in used and _has_other_answers(value, answers.texts):
                    yield (
                        f"{name!r} looks like answers, and only {answers.columns} would be read. "
                        "Set env.answer_column to the right column, or to a list of them."
                    )
        if "answer_separator" in self._open and re.fullmatch(r"\[[^'\"]*,[^'\"]*\]", answers.texts[0][:500]):
            yield f"the answer may be a list. If any item is right, set env.answer_separator to ','. {_OR_WHOLE}"
        if "question_column" not in self._open:
            return
        shown = (question_column, "input") if question_column == "instruction" else (question_column,)
        if question_column in _VAGUE and (other := cells.first(name for name in _VAGUE if name not in shown)):
            yield f"the question would be {question_column!r}, and {other!r} not be shown. Set env.question_column."
        if options := cells.first(_OPTIONS):
            yield (
                f"{options!r} looks like options. Show them with `prompt_template`, as in {{{{ row.{options} }}}}, or "
                "set env.question_column to ask without them."
            )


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


def _is_fraction(value: Any) -> bool:
    return isinstance(value, WorkbookNumber) and abs(value) < 1
