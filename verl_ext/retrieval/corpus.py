"""Corpus files."""

from pathlib import Path
from typing import Any

from ragen_tasks.errors import InputError
from ragen_tasks.files import read_jsonl
from verl_ext.retrieval.base import Passage

MAX_CORPUS_BYTES = 2**30  # the passages and their index are held in memory


def read_corpus(path: Path) -> list[Passage]:
    """The passages of a JSONL file, in order."""
    if path.is_file() and path.stat().st_size > MAX_CORPUS_BYTES:
        raise InputError(f"{path} is larger than {MAX_CORPUS_BYTES // 2**30} GiB, the limit for a corpus. Use a part.")
    passages = [_passage(row, place) for place, row in read_jsonl(path)]
    if not passages:
        raise InputError(f"{path} holds no passages.")
    return passages


def _passage(row: dict[str, Any], place: str) -> Passage:
    body = row.get("contents", row.get("text"))
    if not isinstance(body, str) or not body.strip():
        raise InputError(f'{place} has no passage. Put its text under "contents" or "text". Its keys: {list(row)}.')
    title, newline, text = body.strip().partition("\n")
    if "contents" in row and newline:  # Search-R1 and FlashRAG: a title, perhaps in quotes, and then the text
        title = title.strip()
        return Passage(title[1:-1] if title[0] == title[-1] == '"' else title, text.strip())
    return Passage(str(row.get("title") or "").strip(), body.strip())
