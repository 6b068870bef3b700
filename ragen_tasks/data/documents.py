"""The passages of a document, or of a folder of them."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ragen_tasks.data.cutting import Document, passages_of
from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.findings import EmptyRowError, Findings
from ragen_tasks.data.passages import MAX_SKIPPED_SHARE, SCHEMA, Passage
from ragen_tasks.data.tables import TableRows
from ragen_tasks.data.text import open_text, reading
from ragen_tasks.errors import InputError

logger = logging.getLogger(__name__)

TEXT_SUFFIXES = (".txt", ".text", ".rst", ".md", ".markdown", ".mdx")
_CONVERTED = (".pdf", ".docx", ".html", ".htm")
_PLAIN_TEXT = (".txt", ".text", ".rst", ".pdf")  # the others are Markdown, or become it
SUFFIXES = TEXT_SUFFIXES + _CONVERTED
MAX_DOCUMENT_BYTES = 64 * 2**20

_INSTALL = "For PDF, Word and HTML, run: pip install 'ragen-agent-eval[documents]'"
#: For markdownify: links and images would fill passages with addresses.
_NO_MARKUP: dict[str, Any] = {"strip": ["a", "img"], "escape_underscores": False, "escape_asterisks": False}


class Cutting(NamedTuple):
    """Which files of a folder are read, and how each becomes passages."""

    passage_chars: int | None  # what an index and a server record of it
    passages_of: Callable[[Document], Iterable[Passage]]
    suffixes: Collection[str] = SUFFIXES
    advice: str = ""  # for a user whose files have other suffixes

    @classmethod
    def at(cls, passage_chars: int) -> "Cutting":
        return cls(passage_chars, partial(passages_of, chars=passage_chars))


def is_documents(path: Path) -> bool:
    """Whether it is a folder or a document. Tables are saved as .txt too, by Excel for one."""
    if path.is_dir() or path.suffix.lower() not in TEXT_SUFFIXES:
        return path.is_dir() or path.suffix.lower() in _CONVERTED
    with open_text(path, only_ascii=True) as file:
        start = file.read(4096).lstrip()
    cells = start.partition("\n")[0].split("\t")
    return not (re.match(r'(\[\s*)?\{\s*"', start) or (len(cells) > 1 and SCHEMA.known(cells)))


def list_documents(source: Path, cutting: Cutting) -> list[Path]:
    """The files of a folder that are read, or the one document. The others are named in a warning."""
    files = list_files(source)
    documents = [path for path in files if path.suffix.lower() in cutting.suffixes]
    readable = f"Only these are read: {', '.join(cutting.suffixes)}. {cutting.advice}".strip()
    if not documents:
        raise InputError(f"{source} holds no documents. {readable}")
    converted = [path for path in documents if path.suffix.lower() in _CONVERTED]
    if converted and not all(map(find_spec, ("markitdown", "mammoth", "pypdfium2"))):
        raise InputError(f"{len(converted)} documents, such as {converted[0]}, would not be searched. {_INSTALL}")
    if others := [path.relative_to(source) for path in files if path.suffix.lower() not in cutting.suffixes]:
        logger.warning("%d files in %s are not searched, such as %s. %s", len(others), source, others[0], readable)
    return documents


def document_rows(source: Path, documents: Sequence[Path], cutting: Cutting, findings: Findings) -> TableRows:
    """Each passage as a row of a corpus, with its document's path under `source`."""
    is_empty = True
    for path in documents:
        name = path.relative_to(source if source.is_dir() else source.parent)
        try:
            text, title = _read(path)
        except EmptyRowError as error:
            findings.skip(str(error))
        except InputError as error:
            findings.refuse(str(error))
        else:
            document = Document(name, valid_unicode(text), path.suffix.lower() not in _PLAIN_TEXT, title)
            for passage in cutting.passages_of(document):
                is_empty = False
                yield str(path), passage._asdict() | {"source": name.as_posix()}
    findings.check(str(source), len(documents) - findings.skipped, MAX_SKIPPED_SHARE)
    if is_empty:
        raise InputError(f"The documents in {source} are empty.")


def list_files(source: Path) -> list[Path]:
    """A folder's files at any depth, in the same order on every system, without hidden ones and Word's locks."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    if not source.is_dir():
        return [source]
    files, seen = [], set()
    for parent, folders, names in os.walk(source, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link leads back, or to a folder that was read
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$"))]
    return files


def _read(path: Path) -> tuple[str, str]:
    """A document's text or Markdown, and the title that it gives itself outside that."""
    if not path.is_file() or path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is no plain file of at most {MAX_DOCUMENT_BYTES >> 20} MiB. Split or remove it.")
    if path.suffix.lower() in (".pdf", ".docx"):
        return _converted(path, None)
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_BYTES + 1)
    if text.count("\0") > len(text) / 20 or len(text) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is binary, or UTF-16 with no byte-order mark. Save it in UTF-8, or remove it.")
    text = text.replace("\0", "")
    return (text, "") if path.suffix.lower() in TEXT_SUFFIXES else _converted(path, text)


def _converted(path: Path, html: str | None) -> tuple[str, str]:
    with reading(path), path.open("rb") as file:
        try:
            text, title = (_pdf_text(file), "") if path.suffix.lower() == ".pdf" else _markdown(file, html)
        except Exception as error:  # the parsers share no class
            raise InputError(f"{path} cannot be read ({error!r:.200}). Save it again, or remove it.") from None
    if not text.strip() and html is not None:
        raise EmptyRowError(f"{path} has no text.")
    if not text.strip():
        raise InputError(f"{path} has no text. If it is a scan, run OCR on it; otherwise remove it.")
    return text, title


def _pdf_text(file: BinaryIO) -> str:
    """Not by markitdown, which runs the words of justified text together."""
    import pypdfium2

    with closing(pypdfium2.PdfDocument(file)) as pages:
        text = "\n\n".join(page.get_textpage().get_text_bounded() for page in pages)
    return re.sub("[\r\x02\ufffe]", "", text)  # the last two mark a word that was hyphenated at a line's end


def _markdown(file: BinaryIO, html: str | None) -> tuple[str, str]:
    """The converters are called directly, since markitdown's own choice among them reads a damaged file as text."""
    from markitdown import StreamInfo
    from markitdown.converters import DocxConverter, HtmlConverter

    if html is None:
        result = DocxConverter().convert(file, StreamInfo(), **_NO_MARKUP)
    else:
        result = HtmlConverter().convert_string(html, **_NO_MARKUP)
    return result.markdown, str(result.title or "")
