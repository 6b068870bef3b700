"""Question files, in the layouts of Search-R1, verl, FlashRAG, IRCoT, HotpotQA, 2Wiki and MuSiQue, or plain."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ragen_tasks.envs.qa.evidence import own_passages, supporting_passages, without_passages
from ragen_tasks.envs.qa.tables import read_rows
from ragen_tasks.episode import Instance
from ragen_tasks.episode.text import valid_unicode
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import Corpus
from ragen_tasks.retrieval.cache import cached_folder
from ragen_tasks.retrieval.documents import folder_corpus
from ragen_tasks.utils.cache import file_stamp

_QUESTION_KEYS = ("question", "question_text", "query", "prompt")
_ANSWER_KEYS = ("golden_answers", "answers", "answer", "answer_aliases")
_ID_KEYS = ("id", "_id", "question_id")

_QUOTED = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)*\]")  # as JSON, Python or NumPy prints it


def read_questions(path: Path) -> list[Instance]:
    """Each has an `id` of its own, a `question`, its `answers` and, where labelled, `supporting` [title, text] pairs.

    The text of a pair is empty where the file names only the title.
    """
    questions: dict[str, Instance] = {}
    for number, (place, row) in enumerate(read_rows(path, _QUESTION_KEYS)):
        if row.get("format_version", 1) not in (1, "1"):
            raise InputError(f"{place} has format {row['format_version']!r}, which needs a newer ragen-agent-eval.")
        name = valid_unicode(str(next((row[key] for key in _ID_KEYS if row.get(key) is not None), number))).strip()
        while name in questions:  # Search-R1 joins sets that each count from train_0
            name += f"#{number}"
        questions[name] = {"id": name, "question": _question(row, place), "answers": _answers(row, place)}
        if supporting := supporting_passages(row, place):
            questions[name]["supporting"] = [list(passage) for passage in supporting]
        questions[name] |= _extras(row)
    if not questions:
        raise InputError(f"{path} holds no questions.")
    return list(questions.values())


def pooled_corpus(path: Path) -> Corpus:
    """The passages that come with a file's questions, each once."""

    def fill(folder: Path) -> None:
        passages = {}
        for place, row in read_rows(path, _QUESTION_KEYS):
            if not (own := own_passages(row, place)):
                raise InputError(f"{place} has no passages of its own.")
            passages.update(dict.fromkeys(own))
        with (folder / "corpus.jsonl").open("w") as file:
            file.writelines(json.dumps(passage._asdict()) + "\n" for passage in passages)

    return Corpus(cached_folder("pools", file_stamp(path), fill) / "corpus.jsonl", str(path), pooled=True)


def open_corpus(path: Path) -> Corpus:
    """A folder of documents, a file of passages, or a question file that carries its own."""
    if path.is_dir():
        return folder_corpus(path)
    try:
        return Corpus(path)
    except InputError as error:
        try:
            return pooled_corpus(path)
        except InputError:
            raise error from None


def _extras(row: Mapping[str, Any]) -> dict[str, Any]:
    if "format_version" in row:  # an instance that `verl-ext filter` wrote
        return {key: row[key] for key in ("row", "system", "prompt", "source") if key in row}
    extras: dict[str, Any] = {}
    for message in row["prompt"] if isinstance(row.get("prompt"), list) else ():
        if key := {"system": "system", "user": "prompt"}.get(_field(message, "role")):
            extras[key] = message.get("content")
    if row.get("data_source"):
        extras["source"] = str(row["data_source"])
    used = {*_QUESTION_KEYS, *_ANSWER_KEYS, *_ID_KEYS, "answers_objects"}
    if others := without_passages({key: value for key, value in row.items() if key not in used}):
        extras["row"] = json.loads(json.dumps(others, default=str))
    return extras


def _question(row: Mapping[str, Any], place: str) -> str:
    for value in (*map(row.get, _QUESTION_KEYS[:-1]), _field(row, "extra_info", "question"), _asked(row.get("prompt"))):
        if isinstance(value, str) and value.strip():
            return valid_unicode(value.strip())
    raise InputError(f'{place} has no question. Put its text under "question". Its keys: {list(row)}.')


def _asked(prompt: Any) -> Any:
    """The question in a verl prompt, less the instructions that Search-R1 puts before it for tags of its own."""
    if isinstance(prompt, list):
        prompt = next((m.get("content") for m in reversed(prompt) if _field(m, "role") == "user"), None)
    if isinstance(prompt, str):
        instructions, mark, question = prompt.partition("Question:")
        if mark and "</answer>" in instructions:
            return question
    return prompt


def _answers(row: Mapping[str, Any], place: str) -> list[str]:
    values = [value for key in _ANSWER_KEYS for value in _listed(row.get(key))]
    truth = _field(row, "reward_model", "ground_truth")
    values += _listed(truth.get("target", truth) if isinstance(truth, dict) else truth)
    for ircot in _listed(row.get("answers_objects")):
        values += [*_listed(ircot.get("spans")), *_listed(ircot.get("number"))] if isinstance(ircot, dict) else [ircot]
    for value in values:
        if not isinstance(value, str) and type(value) is not int:  # 1.50 and true have lost their spelling
            raise InputError(f"{place}: the answer {value!r:.200} is not text. Write it in quotes.")
    answers = [valid_unicode(text) for value in values if (text := str(value).strip())]
    if not answers:
        raise InputError(f'{place} has no answer. Put text, or a list of texts, under "answer". Its keys: {list(row)}.')
    return list(dict.fromkeys(answers))


def _field(row: Any, *keys: str) -> Any:
    for key in keys:
        row = row.get(key) if isinstance(row, Mapping) else None
    return row


def _listed(value: Any) -> list[Any]:
    """A list that went through CSV, or a column of strings, arrives as text."""
    if isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value.strip()):
        return list(_unquoted(value))
    return value if isinstance(value, list) else [] if value is None else [value]


def _unquoted(cell: str) -> Iterator[str]:
    for quoted in re.findall(_QUOTED, cell):
        try:
            yield json.loads(quoted)
        except ValueError:
            try:
                yield ast.literal_eval(quoted)
            except (SyntaxError, ValueError):
                yield quoted[1:-1]
