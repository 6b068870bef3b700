"""A passage, and how to find it in a row of a corpus."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.findings import EmptyRowError
from ragen_tasks.data.tables import Schema, column_key
from ragen_tasks.errors import InputError

#: Of a corpus's rows, or of a folder's documents.
MAX_SKIPPED_SHARE = 0.5

#: A row with text under one of these is titled by `title` alone, as the digests in stored indexes require.
_MAIN_KEYS = ("contents", "text", "paragraph_text")
#: As `column_key` spells them. The first that has text is the passage.
TEXT_KEYS = (
    *("contents", "text", "paragraphtext", "pagecontent", "content", "passage", "passagetext", "body", "document"),
    *("documenttext", "doctext", "chunk", "chunktext", "paragraph", "article", "abstract", "文本", "内容", "正文"),
)
_TITLE_KEYS = ("title", "wikipediatitle", "documenttitle", "doctitle", "heading", "headline", "name", "标题", "source")


class Passage(NamedTuple):
    title: str
    text: str

    @property
    def contents(self) -> str:
        """The passage as Search-R1's corpus spells it, which is what its encoder reads."""
        return f'"{self.title}"\n{self.text}' if self.title else self.text


def passage_of(row: Mapping[str, Any], place: str) -> Passage:
    """The passage in a corpus row, or in a document from a server."""
    key = next((key for key in _MAIN_KEYS if isinstance(row.get(key), str) and row[key].strip()), None)
    if key is None:
        return _less_usual(row, place)
    title, body = _title(row.get("title")), valid_unicode(row[key]).strip()
    # Search-R1 and FlashRAG begin `contents` with a line for the title, perhaps in quotes.
    first, newline, rest = (part.strip(" \r") for part in body.partition("\n"))
    first = first[1:-1] if first.startswith('"') and first.endswith('"') else first
    if key == "contents" and newline and title in ("", first, first.strip('"')):
        return Passage(first, rest.strip())
    return Passage(title, body)


def unread_texts(row: Mapping[str, Any], passage: Passage) -> Iterator[str]:
    """The columns that look like a passage, and have more text than the one that was read."""
    read = len(passage.title) + len(passage.text) + 10  # with room for the marks around a title
    return (key for key, value in row.items() if column_key(key) in TEXT_KEYS and len(_text(value)) > read)


def _less_usual(row: Mapping[str, Any], place: str) -> Passage:
    """LangChain keeps the title under `metadata`, and may wrap all in `kwargs`. A BEIR row may have only a title."""
    row = row["kwargs"] if isinstance(row.get("kwargs"), Mapping) else row
    cells = {column_key(key): value for key, value in row.items()}
    texts = [_text(cells[key]) for key in TEXT_KEYS if key in cells]
    if not texts:
        raise InputError(f'{place} has no passage. Name its column "text". Its columns: {list(row)}.')
    metadata = cells["metadata"] if isinstance(cells.get("metadata"), Mapping) else {}
    title = _title(next((fields[key] for key in _TITLE_KEYS for fields in (cells, metadata) if fields.get(key)), ""))
    text = next(filter(None, texts), _title(cells.get("title")))
    if not text:
        raise EmptyRowError(f"{place} has no text.")
    return Passage(title, valid_unicode(text))


def _title(value: Any) -> str:
    return valid_unicode(" ".join(str(value or "").split()))


def _text(value: Any) -> str:
    """KILT's text is a list of paragraphs."""
    if isinstance(value, list):
        return " ".join(filter(None, map(_text, value)))
    return str(value).strip() if isinstance(value, str | int) else ""


def _name_cells(cells: Sequence[str]) -> list[str] | None:
    """MS MARCO's and ColBERT's collections have no header."""
    has_id = len(cells) in (2, 3) and re.fullmatch(r"[\w:.-]{0,40}\d", cells[0]) and cells[1].strip()
    return ["id", "text", "title"][: len(cells)] if has_id else None


SCHEMA = Schema((*TEXT_KEYS, "kwargs"), nested=(), example="title,text", name_cells=_name_cells)
