"""Which columns of a question file hold the question and its answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from ragen_tasks.data.findings import EmptyRowError
from ragen_tasks.data.questions.answers import answers_in, unprinted
from ragen_tasks.data.questions.evidence import PASSAGE_KEYS
from ragen_tasks.data.tables import Schema, column_key
from ragen_tasks.settings.keys import Settings, key

#: The first of these that has text is the question. A dot leads into an object.
QUESTIONS = (
    *("question", "question_text", "query", "extra_info.question", "prompt", "questions", "problem", "user_input"),
    *("inputs.question", "instruction", "input", "messages", "q", "问题", "frage", "pregunta"),
)
#: All of these are answers.
ANSWERS = (
    *("golden_answers", "answers", "answer", "answer_aliases", "possible_answers", "answers_objects"),
    "reward_model.ground_truth",
)
#: In a row that has none of those, the first of these.
OTHER_ANSWERS = (
    *("gold_answers", "gold_answer", "golden_answer", "correct_answers", "correct_answer", "final_answer"),
    *("expected_answer", "reference_answer", "answer_text", "ground_truths", "ground_truth", "expected_output"),
    *("outputs.answer", "targets", "target", "output", "a", "答案", "antwort", "respuesta", "réponse"),
)
IDS = ("id", "_id", "question_id", "qid")

_Name = Annotated[str, Field(min_length=1)]
_Names = _Name | Annotated[list[_Name], Field(min_length=1)]


class ColumnSettings(Settings):
    """The keys under `env` that settle how a question file is read."""

    question_column: _Name | None = key("A dot leads into an object, as in `extra_info.question`", default=None)
    answer_column: _Names | None = key("A name, or a list of names whose answers are all accepted", default=None)
    answer_separator: Literal[False] | _Name | None = key(
        r"What stands between accepted answers in one cell, such as `;` or `\n`. `false` takes each cell as it is",
        default=None,
    )

    @field_validator("answer_separator")
    @classmethod
    def _read_escapes(cls, value: Any) -> Any:
        if value == "false":  # from a command line
            return False
        return value and value.replace("\\n", "\n").replace("\\t", "\t")  # as a shell passes them

    @property
    def answer_columns(self) -> list[str]:
        """`answer_column` as a list."""
        return [self.answer_column] if isinstance(self.answer_column, str) else self.answer_column or []

    def schema_of_table(self) -> Schema:
        """What the table reader is to look for."""
        named = filter(None, (self.question_column, *self.answer_columns))
        names = (*QUESTIONS, *ANSWERS, *OTHER_ANSWERS, *named, "paragraphs", "context")
        columns = {column_key(part) for name in names for part in (name, name.partition(".")[0])}
        nested = {column_key(name) for name in (*PASSAGE_KEYS, *ANSWERS, "prompt", "messages", "output", "qas")}
        example = "question,answer (for other names, set env.question_column and env.answer_column)"
        return Schema(columns, nested, example, _name_cells)


USUAL_COLUMNS = ColumnSettings()


class Answers(NamedTuple):
    """A row's gold answers, and the columns that they came from."""

    texts: list[str]
    columns: list[str]


class Cells:
    """A row, whose columns are found by any spelling of their names."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row = row
        self._values = _by_key(row)

    def get(self, name: str) -> Any:
        """A column's value, or with a dot in `name` a field's within it. None if there is no such column."""
        column, dot, field = name.partition(".")
        if dot and column_key(name) not in self._values:
            inner = unprinted(self._values.get(column_key(column)))
            return Cells(inner).get(field) if isinstance(inner, Mapping) else None
        return self._values.get(column_key(name))

    def has(self, name: str) -> bool:
        """Whether there is such a column, even if it is empty."""
        return column_key(name) in self._values or self.get(name) is not None

    def first(self, names: Iterable[str]) -> str | None:
        """The first of these columns that is not empty."""
        return next((name for name in names if self.get(name) not in (None, "")), None)


def question_of(cells: Cells, settings: ColumnSettings) -> tuple[str, str]:
    """A row's question, and the column that it came from. In Alpaca's layout, `input` follows `instruction`."""
    names = [settings.question_column] if settings.question_column else QUESTIONS
    for name in names:
        if question := _asked(cells.get(name), name):
            data = cells.get("input") if name == "instruction" and not settings.question_column else None
            return f"{question}\n\n{data.strip()}" if isinstance(data, str) and data.strip() else question, name
        if cells.get(name) == "" and not cells.has("reward_model"):  # another column is no stand-in for a blank cell
            break
    raise _lacking("question", names, cells)


def answers_of(cells: Cells, settings: ColumnSettings) -> Answers:
    """A row's gold answers."""
    names = (
        settings.answer_columns
        or [name for name in ANSWERS if cells.has(name)]
        or [name for name in OTHER_ANSWERS if cells.has(name)][:1]
    )
    found = {name: answers_in(_listed(cells.get(name), name, settings), settings.answer_separator) for name in names}
    if not names:
        found = {"messages": answers_in(message_of(cells.get("messages"), "assistant"), settings.answer_separator)}
    elif not settings.answer_column:
        found = _with_true_list(found, cells)
    texts = list(dict.fromkeys(text for texts in found.values() for text in texts))
    if not texts:
        raise _lacking("answer", names, cells)
    return Answers(texts, list(found))


def message_of(messages: Any, role: str) -> str | None:
    """The text of the last chat message of a role, if `messages` is a list of them."""
    messages = unprinted(messages)
    for message in reversed(messages) if isinstance(messages, list) else ():
        if isinstance(message, Mapping) and message.get("role") == role:
            content = message.get("content")
            if isinstance(content, list):
                return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
            return content if isinstance(content, str) else None
    return None


def _by_key(row: Mapping[Any, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in row.items():
        if values.get(plain := column_key(str(name))) is None:
            values[plain] = value
    return values


def _listed(cell: Any, column: str, settings: ColumnSettings) -> Any:
    """`[1990, 1991]` is a list under a plural name. Under another it may be an interval."""
    is_list = settings.answer_separator or (settings.answer_separator is None and column_key(column).endswith("s"))
    if is_list and isinstance(cell, str) and (found := re.fullmatch(r"\s*\[([^][\"']+)\]\s*", cell)):
        return found[1] if settings.answer_separator else re.split(r",\s+|,(?!\d{3}\b)", found[1])
    return cell


def _asked(value: Any, column: str) -> str:
    """A prompt loses the instructions that Search-R1 puts before the question for tags of its own."""
    text = message_of(value, "user") or value
    if not isinstance(text, str):
        return ""
    instructions, mark, question = text.partition("Question:")
    return (question if column == "prompt" and mark and "</answer>" in instructions else text).strip()


def _with_true_list(found: dict[str, list[str]], cells: Cells) -> dict[str, list[str]]:
    """Some verl files join the answers into one text as the ground truth, and keep their list in `extra_info`."""
    joined = found.get("reward_model.ground_truth", [])
    for name in ("extra_info.golden_answers", "extra_info.answers", "extra_info.answer") if len(joined) == 1 else ():
        if isinstance(listed := unprinted(cells.get(name)), list) and all(isinstance(item, str) for item in listed):
            rest = joined[0]
            for answer in sorted(answers := answers_in(listed), key=len, reverse=True):
                rest = rest.replace(answer, " ")
            if answers and not re.search(r"\w", re.sub(r"\bor\b", "", rest)):
                return found | {"reward_model.ground_truth": answers}
    return found


def _lacking(what: str, names: Sequence[str], cells: Cells) -> EmptyRowError:
    if present := [name for name in names if cells.has(name)]:
        return EmptyRowError(f"has no {what}: its {present[0]!r} is empty or holds no text.")
    named = f" {names[0]!r}" if len(names) == 1 else ""
    return EmptyRowError(f"has no {what} column{named}. Set env.{what}_column to one of {list(cells.row)}.")


def _name_cells(cells: Sequence[str]) -> list[str] | None:
    """DPR's question files have no header."""
    is_dpr = len(cells) == 2 and re.match(r"""\"?\[['"]""", cells[1])
    return ["question", "answers"] if is_dpr else None
