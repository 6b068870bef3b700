"""From a question file to its questions, or to the passages that come with them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.findings import EmptyRowError, Findings
from ragen_tasks.data.passages import Passage
from ragen_tasks.data.questions.columns import (
    IDS,
    USUAL_COLUMNS,
    Cells,
    ColumnSettings,
    answers_of,
    message_of,
    question_of,
)
from ragen_tasks.data.questions.doubts import Doubts
from ragen_tasks.data.questions.evidence import own_passages, supporting_passages, without_passages
from ragen_tasks.data.questions.question import Question
from ragen_tasks.data.tables import TableRows, column_key, read_rows
from ragen_tasks.data.text import plain_keys, reading
from ragen_tasks.errors import InputError

MAX_BYTES = 2**31
MAX_SKIPPED_SHARE = 0.1
_HOPELESS = 10_000  # rows without one question, after which the rest is not read


class QuestionFile(NamedTuple):
    """A file's questions, and how many of its rows were left out."""

    questions: list[Question]
    skipped: int


def read_questions(path: Path, columns: ColumnSettings = USUAL_COLUMNS) -> list[dict[str, Any]]:
    """A file's questions as plain JSON."""
    return [question.as_instance() for question in read_question_file(path, columns).questions]


def read_question_file(
    path: Path, columns: ColumnSettings = USUAL_COLUMNS, settled: Collection[str] = ()
) -> QuestionFile:
    """Each question gets an id of its own. Rows that lack a question or an answer are counted, and named in a warning.

    A file that can be read in two ways is refused, unless the setting that decides is given, or named in `settled`.
    """
    questions: dict[str, Question] = {}
    findings, doubts, unanswerable = Findings(), Doubts(columns, settled), 0
    for number, (place, row) in enumerate(question_rows(path, columns, findings)):
        if row.get("format_version", 1) not in (1, "1"):
            raise InputError(f"{place} has format {row['format_version']!r}, which needs a newer ragen-agent-eval.")
        if _is_unanswerable(row):
            unanswerable += 1
            continue
        cells = Cells(row)
        name = _id(cells, number)
        while name in questions:  # Search-R1 joins sets that each count from train_0
            name += f"#{number}"
        try:
            question = _as_written(name, row) if _is_ours(row) else _question(name, cells, columns, doubts)
        except EmptyRowError as error:
            findings.skip(f"{place} {error}")
            if findings.skipped >= _HOPELESS and not questions:
                break
            continue
        except InputError as error:
            findings.refuse(f"{place}: {error}")
            continue
        questions[name] = replace(question, supporting=supporting_passages(row, place))
    findings.check(str(path), len(questions), MAX_SKIPPED_SHARE)
    if not questions:
        raise InputError(f"{path} holds no questions.")
    doubts.check(path)
    if unanswerable:
        findings.warn(f"{path}: {unanswerable} questions are marked as having no answer, and are left out.")
    findings.log(str(path))
    return QuestionFile(list(questions.values()), findings.skipped + unanswerable)


def question_rows(path: Path, columns: ColumnSettings, findings: Findings) -> TableRows:
    """One row a question. SQuAD's articles, which hold paragraphs that hold questions, are taken apart."""
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for questions. Split it.")
    for place, row in read_rows(path, columns.schema_of_table(), findings):
        paragraphs = _objects(row.get("paragraphs")) or [row]
        if not any("qas" in paragraph for paragraph in paragraphs):
            yield place, row
            continue
        for paragraph in paragraphs:
            passage = {"title": row.get("title"), "context": paragraph.get("context")}
            for asked in _objects(paragraph.get("qas")):
                yield f"{place}, question {asked.get('id')!r}", passage | plain_keys(asked, place)


def pooled_rows(path: Path, columns: ColumnSettings, findings: Findings) -> TableRows:
    """The passages that come with a file's questions, each once, as rows of a corpus."""
    seen: set[Passage] = set()
    for place, row in question_rows(path, columns, findings):
        own = own_passages(row, place)
        if not own and _is_playable(row, columns):
            raise InputError(f"{place} has no passages of its own.")
        yield from ((place, passage._asdict()) for passage in dict.fromkeys(own) if passage not in seen)
        seen.update(own)


def _question(name: str, cells: Cells, columns: ColumnSettings, doubts: Doubts) -> Question:
    text, column = question_of(cells, columns)
    answers = answers_of(cells, columns)
    doubts.note(cells, column, answers)
    messages, source = cells.get("prompt") or cells.get("messages"), cells.get("data_source")
    used = set(map(column_key, (column, *answers.columns, *IDS, "prompt")))
    others = without_passages({key: value for key, value in cells.row.items() if column_key(key) not in used})
    return Question(
        name,
        valid_unicode(text),
        answers.texts,
        row=json.loads(json.dumps(others, default=str), parse_constant=lambda _: None) or None,
        system=message_of(messages, "system"),
        prompt=message_of(messages, "user"),
        source=str(source) if source else None,
    )


def _is_ours(row: Mapping[str, Any]) -> bool:
    """Whether `verl-ext filter` wrote it. Its columns are settled."""
    answers = row.get("answers")
    is_filled = "format_version" in row and isinstance(answers, list) and bool(answers)
    return is_filled and all(isinstance(text, str) for text in [row.get("question"), *row["answers"]])


def _as_written(name: str, row: Mapping[str, Any]) -> Question:
    others = {key: row[key] for key in ("row", "system", "prompt", "source") if key in row}
    return Question(name, row["question"], row["answers"], **others)


def _is_unanswerable(row: Mapping[str, Any]) -> bool:
    """As SQuAD 2.0 marks it, in its own files and on the hub."""
    return row.get("is_impossible") is True or row.get("answers") == {"text": [], "answer_start": []}


def _is_playable(row: Mapping[str, Any], columns: ColumnSettings) -> bool:
    try:
        return bool(question_of(Cells(row), columns) and answers_of(Cells(row), columns))
    except EmptyRowError:
        return False


def _id(cells: Cells, number: int) -> str:
    column = cells.first(IDS)
    value = cells.get(column) if column else number
    return valid_unicode(str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
