"""Question files."""

from pathlib import Path
from typing import Any

from ragen_tasks.episode import Instance
from ragen_tasks.errors import InputError
from ragen_tasks.files import read_jsonl

_ANSWER_KEYS = ("golden_answers", "answers", "answer", "answer_aliases")


def read_questions(path: Path) -> list[Instance]:
    """The questions of a JSONL file in a plain, FlashRAG, IRCoT or MuSiQue layout."""
    questions = [
        {
            "id": str(row.get("id", row.get("question_id", number))),
            "question": _question(row, place),
            "answers": _answers(row, place),
        }
        for number, (place, row) in enumerate(read_jsonl(path))
    ]
    if not questions:
        raise InputError(f"{path} holds no questions.")
    return questions


def _question(row: dict[str, Any], place: str) -> str:
    question = row.get("question", row.get("question_text"))
    if not isinstance(question, str) or not question.strip():
        raise InputError(f'{place} has no question. Put its text under "question". Its keys: {list(row)}.')
    return question.strip()


def _answers(row: dict[str, Any], place: str) -> list[str]:
    values = [value for key in _ANSWER_KEYS for value in _listed(row.get(key))]
    for ircot in _listed(row.get("answers_objects")):
        values += [*_listed(ircot.get("spans")), *_listed(ircot.get("number"))] if isinstance(ircot, dict) else [ircot]
    for value in values:
        if type(value) not in (str, int):  # 1.50 and true have lost their spelling
            raise InputError(f"{place}: the answer {value!r} is not text. Write it in quotes.")
    answers = [text for value in values if (text := str(value).strip())]
    if not answers:
        raise InputError(f'{place} has no answer. Put text, or a list of texts, under "answer". Its keys: {list(row)}.')
    return list(dict.fromkeys(answers))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
