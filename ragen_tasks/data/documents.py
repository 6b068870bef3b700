"""A document, or a folder of them, as a corpus."""

import json
import os
import re
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from ragen_tasks.data.cache import file_stamp
from ragen_tasks.data.corpus import MAX_SKIPPED_SHARE, Corpus
from ragen_tasks.data.cutting import TEXT_CHARS, Document, first_release_passages_of, passages_of
from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.findings import Findings
from ragen_tasks.data.passages import SCHEMA
from ragen_tasks.data.text import NotText, open_text, reading
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Passage
from ragen_tasks.retrieval.cache import cached_reading

_TEXT = (".txt", ".text", ".rst", ".md", ".markdown", ".mdx")
_CONVERTED = (".pdf", ".docx", ".html", ".htm")
_PLAIN_TEXT = (".txt", ".text", ".rst", ".pdf")  # the others are Markdown, or become it
SUFFIXES = _TEXT + _CONVERTED
MAX_DOCUMENT_BYTES = 64 * 2**20

_INSTALL = "For PDF, Word and HTML, run: pip install 'ragen-agent-eval[documents]'"
#: For markdownify: links and images would fill passages with addresses.
_NO_MARKUP: dict[str, Any] = {"strip": ["a", "img"], "escape_underscores": False, "escape_asterisks": False}


def is_documents(path: Path) -> bool:
    """Whether it is a folder or a document. Tables are saved as .txt too, by Excel for one."""
    if path.is_dir() or path.suffix.lower() not in _TEXT:
        return path.is_dir() or path.suffix.lower() in _CONVERTED
    with open_text(path, only_ascii=True) as file:
        start = file.read(4096).lstrip()
    cells = start.partition("\n")[0].split("\t")
    return not (re.match(r'(\[\s*)?\{\s*"', start) or (len(cells) > 1 and SCHEMA.known(cells)))


def folder_corpus(source: Path, passage_chars: int | None = TEXT_CHARS) -> Corpus:
    """The passages of a folder's documents, or of one document.

    Args:
        source: The folder or the document.
        passage_chars: The longest text of a passage. None reads and cuts as release 0.1.0 did, for its indexes.
    """
    converts = passage_chars is not None and all(map(find_spec, ("markitdown", "mammoth", "pypdfium2")))
    suffixes = SUFFIXES if converts else _TEXT
    files = list_files(source)
    documents = [path for path in files if path.suffix.lower() in suffixes]
    others = [path for path in files if path.suffix.lower() not in suffixes]
    readable = f"Only these are read: {', '.join(suffixes)}."
    if not converts:
        readable += f" {_INSTALL if passage_chars else 'For more, build a new index.'}"
    if not documents:
        raise InputError(f"{source} holds no documents. {readable}")
    if passage_chars and (unread := [path for path in others if path.suffix.lower() in _CONVERTED]):
        raise InputError(f"{len(unread)} documents, such as {unread[0]}, would not be searched. {_INSTALL}")
    root = source if source.is_dir() else source.parent

    def fill(cache: Path, findings: Findings) -> None:
        with (cache / "corpus.jsonl").open("w") as file:
            for path in tqdm(documents, f"Reading {source.name}", unit=" documents", delay=5):
                origin = {"source": path.relative_to(root).as_posix()}
                passages = _passages(path, root, passage_chars, findings)
                file.writelines(json.dumps(passage._asdict() | origin) + "\n" for passage in passages)
            findings.check(str(source), len(documents) - findings.skipped, MAX_SKIPPED_SHARE)
            if not file.tell():
                raise InputError(f"The documents in {source} are empty.")

    stamps = "\n".join([str(passage_chars), str(root), *(f"{path} {file_stamp(path)}" for path in documents)])
    folder, findings = cached_reading("documents", stamps, fill)
    if others:
        example = others[0].relative_to(root)
        findings.warnings.insert(0, f"{len(others)} files in {source} are not searched, such as {example}. {readable}")
    findings.log(str(source))
    corpus = Corpus(folder / "corpus.jsonl", name=str(source))
    corpus.passage_chars, corpus.skipped = passage_chars, findings.skipped
    return corpus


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


def _passages(path: Path, root: Path, chars: int | None, findings: Findings) -> list[Passage]:
    try:
        text, title = _read(path)
    except NotText as error:
        findings.refuse(str(error))
        return []
    except InputError as error:
        findings.skip(str(error))
        return []
    is_markdown = path.suffix.lower() not in _PLAIN_TEXT
    document = Document(path.relative_to(root), valid_unicode(text), is_markdown, title)
    return list(first_release_passages_of(document) if chars is None else passages_of(document, chars))


def _read(path: Path) -> tuple[str, str]:
    """A document's text or Markdown, and the title that it gives itself outside that."""
    if not path.is_file() or path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is no plain file of at most {MAX_DOCUMENT_BYTES >> 20} MiB. Split or remove it.")
    if path.suffix.lower() in (".pdf", ".docx"):
        return _converted(path, None)
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_BYTES + 1)
    if text.count("\0") > len(text) / 20 or len(text) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is binary, or UTF-16 with no byte-order mark. Save the file in UTF-8.")
    text = text.replace("\0", "")
    return (text, "") if path.suffix.lower() in _TEXT else _converted(path, text)


def _converted(path: Path, html: str | None) -> tuple[str, str]:
    with reading(path), path.open("rb") as file:
        try:
            text, title = (_pdf_text(file), "") if path.suffix.lower() == ".pdf" else _markdown(file, html)
        except Exception as error:  # the parsers share no class
            raise InputError(f"{path} cannot be read ({error!r:.200}). Save it again, with no password.") from None
    if not text.strip():
        raise InputError(f"{path} has no text. If it is a scan, run OCR on it.")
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
