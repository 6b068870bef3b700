"""A folder of text and Markdown documents as a corpus.

An index records a digest of the passages, so the same documents must give the same ones in every release. That is why
no library cuts them.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ragen_tasks.errors import InputError
from ragen_tasks.retrieval.base import Passage
from ragen_tasks.retrieval.cache import cached_folder
from ragen_tasks.retrieval.corpus import Corpus
from ragen_tasks.utils.cache import file_stamp
from ragen_tasks.utils.files import read_text

logger = logging.getLogger(__name__)

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst")
MAX_DOCUMENT_BYTES = 64 * 2**20

#: Three passages with their titles fit in a search result of the default size, so none is cut before the model.
TEXT_CHARS, TITLE_CHARS = 400, 90

_MARKDOWN = (".md", ".markdown", ".mdx")
_HEADING = re.compile(r" {0,3}#{1,6}[ \t]+(.*)")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})")
#: Where a passage may end, from the best place to the worst.
_BREAKS = tuple(map(re.compile, (r"\n\n", r"[.!?][\"')\]]? |[。\uff01\uff1f]", r"\n", " ")))


def folder_corpus(folder: Path) -> Corpus:
    documents, others = list_documents(folder)
    if not documents:
        raise InputError(f"{folder} holds no documents. Save them as text, in files ending in {', '.join(SUFFIXES)}.")
    if others:
        logger.warning(
            "%d files in %s are not searched, such as %s. Only these are read: %s.",
            *(len(others), folder, others[0].relative_to(folder), ", ".join(SUFFIXES)),
        )

    def fill(cache: Path) -> None:
        with (cache / "corpus.jsonl").open("w") as file:
            for path in tqdm(documents, f"Reading {folder.name}", unit=" documents", delay=5):
                source = {"source": path.relative_to(folder).as_posix()}
                file.writelines(json.dumps(passage._asdict() | source) + "\n" for passage in passages_of(path))
            if not file.tell():
                raise InputError(f"The documents in {folder} are empty.")

    stamps = "\n".join(f"{path} {file_stamp(path)}" for path in documents)
    return Corpus(cached_folder("documents", stamps, fill) / "corpus.jsonl", name=str(folder))


def list_documents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The documents at any depth, in the same order on every system, and the other files. Hidden ones are neither."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link leads back, or to a folder that was read
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    documents = [path for path in files if path.suffix.lower() in SUFFIXES]
    return documents, [path for path in files if path.suffix.lower() not in SUFFIXES]


def passages_of(path: Path) -> Iterator[Passage]:
    """Titled with the document's name, and in Markdown also with the heading above them."""
    name, text = " ".join(path.stem.replace("_", " ").split()), _read(path)
    for heading, body in _sections(text) if path.suffix.lower() in _MARKDOWN else [("", text)]:
        title = f"{name}: {heading}" if heading and heading.casefold() != name.casefold() else heading or name
        if len(title) > TITLE_CHARS:
            title, body = title[:TITLE_CHARS].rstrip(), f"{heading}\n\n{body}"
        yield from (Passage(title, piece) for piece in pieces(body.strip() or heading))


def pieces(text: str) -> Iterator[str]:
    """All the text, in pieces of at most `TEXT_CHARS`. Each ends at the best break that leaves it a third full."""
    paragraphs = re.split(r"\n{2,}", "\n".join(" ".join(line.split()) for line in text.split("\n")))
    text, start = "\n\n".join(paragraphs), 0
    while start < len(text):
        end = start + TEXT_CHARS
        if end < len(text):
            found = (list(mark.finditer(text, start + TEXT_CHARS // 3, end)) for mark in _BREAKS)
            end = next((marks[-1].end() for marks in found if marks), end)
        if piece := " ".join(text[start:end].split()):
            yield piece
        start = end


def _sections(text: str) -> Iterator[tuple[str, str]]:
    """Each heading with the text under it. A `#` in fenced code is no heading."""
    heading, lines, fence = "", list[str](), ""
    for line in text.split("\n"):
        if marks := _FENCE.match(line):
            fence = marks[1] if not fence else "" if marks[1].startswith(fence) else fence
        if not fence and (match := _HEADING.match(line)):
            yield heading, "\n".join(lines)
            words = match[1].split()
            heading, lines = " ".join(words[:-1] if words and not words[-1].strip("#") else words), []
        else:
            lines.append(line)
    yield heading, "\n".join(lines)


def _read(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is no plain file of at most {MAX_DOCUMENT_BYTES >> 20} MiB. Split or remove it.")
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is binary or UTF-16. Save the file in UTF-8.")
    return text
