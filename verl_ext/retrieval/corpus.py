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
    title = str(row.get("title") or "").strip()
    # Search-R1 and FlashRAG begin `contents` with a line for the title, perhaps in quotes.
    first, newline, rest = (part.strip(" \r") for part in body.strip().partition("\n"))
    first = first[1:-1] if first.startswith('"') and first.endswith('"') else first
    if "contents" in row and newline and title in ("", first):
        return Passage(first, rest.strip())
    return Passage(title, body.strip())
