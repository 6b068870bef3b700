"""Question files, and the corpora that come with them."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ragen_tasks.data.cache import file_stamp
from ragen_tasks.data.documents import folder_corpus, is_documents
from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.findings import Findings
from ragen_tasks.data.questions.columns import (
    IDS,
    Cells,
    ColumnSettings,
    EmptyRowError,
    answers_of,
    message_of,
    question_of,
)
from ragen_tasks.data.questions.doubts import Doubts
from ragen_tasks.data.tables import Rows, column_key, read_rows
from ragen_tasks.data.text import current_encoding, plain_keys, reading
from ragen_tasks.envs.qa.evidence import own_passages, supporting_passages, without_passages
from ragen_tasks.episode import Instance
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Corpus
from ragen_tasks.retrieval.cache import cached_folder
from ragen_tasks.retrieval.local import passage_chars_for

MAX_BYTES = 2**31
MAX_SKIPPED_SHARE = 0.1
_HOPELESS = 10_000  # rows without one question, after which the rest is not read

USUAL_COLUMNS = ColumnSettings()


class QuestionFile(NamedTuple):
    """A file's questions, and how many of its rows were left out."""

    questions: list[Instance]
    skipped: int


def read_questions(path: Path, columns: ColumnSettings = USUAL_COLUMNS) -> list[Instance]:
    """Each has an `id` of its own, a `question`, its `answers` and, where labelled, `supporting` [title, text] pairs.

    The text of a pair is empty where the file names only the title.
    """
    return read_question_file(path, columns).questions


def read_question_file(
    path: Path, columns: ColumnSettings = USUAL_COLUMNS, settled: Collection[str] = ()
) -> QuestionFile:
    """`read_questions`, with the count of rows that lack a question or an answer. Those are named in a warning.

    A file that can be read in two ways is refused, unless the setting that decides is given, or named in `settled`.
    """
    questions: dict[str, Instance] = {}
    findings, doubts, unanswerable = Findings(), Doubts(columns, settled), 0
    for number, (place, row) in enumerate(question_rows(path, columns, findings)):
        if row.get("format_version", 1) not in (1, "1"):
            raise InputError(f"{place} has format {row['format_version']!r}, which needs a newer ragen-agent-eval.")
        if _is_unanswerable(row):
            unanswerable += 1
            continue
        cells = Cells(row)
        try:
            question = _as_written(row) if _is_ours(row) else _question(cells, columns, doubts, place)
        except EmptyRowError as error:
            findings.skip(f"{place} {error}")
            if findings.skipped >= _HOPELESS and not questions:
                break
            continue
        except InputError as error:
            findings.refuse(f"{place}: {error}")
            continue
        name = _id(cells, number)
        while name in questions:  # Search-R1 joins sets that each count from train_0
            name += f"#{number}"
        questions[name] = {"id": name, **question}
        if supporting := supporting_passages(row, place):
            questions[name]["supporting"] = [list(passage) for passage in supporting]
    findings.check(str(path), len(questions), MAX_SKIPPED_SHARE)
    if not questions:
        raise InputError(f"{path} holds no questions.")
    doubts.check(path)
    if unanswerable:
        findings.warn(f"{path}: {unanswerable} questions are marked as having no answer, and are left out.")
    findings.log(str(path))
    return QuestionFile(list(questions.values()), findings.skipped + unanswerable)


def question_rows(path: Path, columns: ColumnSettings, findings: Findings) -> Rows:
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


def pooled_corpus(path: Path, columns: ColumnSettings = USUAL_COLUMNS) -> Corpus:
    """The passages that come with a file's questions, each once."""

    def fill(folder: Path) -> None:
        passages, findings = {}, Findings()
        for place, row in question_rows(path, columns, findings):
            own = own_passages(row, place)
            if not own and _is_playable(row, columns):
                raise InputError(f"{place} has no passages of its own.")
            passages.update(dict.fromkeys(own))
        findings.check(str(path), len(passages), MAX_SKIPPED_SHARE)
        with (folder / "corpus.jsonl").open("w") as file:
            file.writelines(json.dumps(passage._asdict()) + "\n" for passage in passages)

    folder = cached_folder("pools-2", f"{current_encoding.get()} {file_stamp(path)}", fill)
    return Corpus(folder / "corpus.jsonl", str(path), pooled=True)


def open_corpus(path: Path, passage_chars: int | None = None, index: Path | None = None) -> Corpus:
    """A folder of documents, one document, a table of passages, or a question file that carries its own.

    Args:
        path: Any of these.
        passage_chars: The size to cut documents to.
        index: Its index, if it has one, so that documents are cut as they were for that.
    """
    if is_documents(path):
        return folder_corpus(path, passage_chars_for(passage_chars, index))
    if passage_chars:
        raise InputError(f"`passage_chars` cuts documents, and each row of {path} is one passage. Remove it.")
    try:
        return Corpus(path)
    except InputError as error:
        try:
            return pooled_corpus(path)
        except InputError:
            raise error from None


def _question(cells: Cells, columns: ColumnSettings, doubts: Doubts, place: str) -> Instance:
    text, column = question_of(cells, columns)
    answers = answers_of(cells, columns)
    doubts.note(cells, column, answers, is_workbook=", sheet " in place)
    question: Instance = {"question": valid_unicode(text), "answers": answers.texts}
    for role, key in (("system", "system"), ("user", "prompt")):
        if (content := message_of(cells.get("prompt") or cells.get("messages"), role)) is not None:
            question[key] = content
    if cells.get("data_source"):
        question["source"] = str(cells.get("data_source"))
    used = {column_key(name) for name in (column, *answers.columns, *IDS, "prompt")}
    if others := without_passages({key: value for key, value in cells.row.items() if column_key(key) not in used}):
        question["row"] = json.loads(json.dumps(others, default=str), parse_constant=lambda _: None)
    return question


def _is_ours(row: Mapping[str, Any]) -> bool:
    """Whether `verl-ext filter` wrote it. Its columns are settled."""
    return "format_version" in row and isinstance(row.get("question"), str) and isinstance(row.get("answers"), list)


def _as_written(row: Mapping[str, Any]) -> Instance:
    return {key: row[key] for key in ("question", "answers", "row", "system", "prompt", "source") if key in row}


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
