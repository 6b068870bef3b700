"""From a document's text to passages.

An index records a digest of the passages, so the same text must give the same ones in every release. That is why no
library cuts them.
"""

import re
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from pathlib import PurePath
from typing import NamedTuple

from ragen_tasks.data.passages import Passage

#: Three passages with their titles fit in a search result of the default size, so none is cut before the model.
TEXT_CHARS, TITLE_CHARS = 400, 90

_NAME_CHARS = 70  # of a title, which leaves some for the heading
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(.*)")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})")
_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(.*?\n)\1[ \t]*(?:\n|$)", re.DOTALL)
_TITLE_FIELD = re.compile(r"(?im)^title *[:=] *([^>|\s].*)$")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[|: \t-]+")
#: Where a passage may end, from the best place to the worst.
_BREAKS = tuple(map(re.compile, (r"\n\n", r"[.!?][\"')\]]? |[。\uff01\uff1f]", r"\n", " ")))


class Document(NamedTuple):
    """A document's path within its corpus, and what it says."""

    path: PurePath
    text: str
    is_markdown: bool
    title: str = ""


class Section(NamedTuple):
    level: int
    heading: str
    body: str


def passages_of(document: Document, chars: int) -> Iterator[Passage]:
    """Titled with the document's folders, name and title, and the headings above them.

    >>> text = "# Fares\\n| Line | Price |\\n|---|---|\\n| Orsa | 4 |"
    >>> list(passages_of(Document(PurePath("ferry/index.md"), text, is_markdown=True), 400))
    [Passage(title='ferry: Fares', text='Line: Orsa; Price: 4')]
    """
    text, title = _front_matter(document.text) if document.is_markdown else (document.text, "")
    name = _name(document.path, " ".join((title or document.title).split()))
    sections = list(sections_of(text, document.is_markdown))
    above: dict[int, str] = {}
    for (level, heading, body), following in pairwise([*sections, Section(0, "", "")]):
        above = {depth: outer for depth, outer in above.items() if depth < level} | {level: heading}
        title, is_complete = _title(name, list(above.values()))
        body = "\n".join(_rows_spelt_out(body)) if document.is_markdown else body
        if not is_complete or not (body.strip() or following.level > level):
            body = f"{heading}\n\n{body}"
        yield from (Passage(title, piece) for piece in pieces(body.strip(), chars) if re.search(r"\w", piece))


def pieces(text: str, chars: int = TEXT_CHARS) -> Iterator[str]:
    """All the text, in pieces of at most `chars`. Each ends at the best break that leaves it a third full."""
    paragraphs = re.split(r"\n{2,}", "\n".join(" ".join(line.split()) for line in text.split("\n")))
    text, start = "\n\n".join(paragraphs), 0
    while start < len(text):
        end = start + chars
        if end < len(text):
            found = (list(mark.finditer(text, start + chars // 3, end)) for mark in _BREAKS)
            end = next((marks[-1].end() for marks in found if marks), end)
        if piece := " ".join(text[start:end].split()):
            yield piece
        start = end


def as_words(name: str) -> str:
    """A file's or a folder's name, for a title."""
    return " ".join(name.replace("_", " ").split())


def _name(path: PurePath, title: str) -> str:
    """The folders and the file's name, and its title where that says something else."""
    parts = [as_words(folder) for folder in path.parts[:-1]]
    stem = as_words(path.stem)
    is_idle = stem.lower() in ("index", "readme") and (parts or title)
    if not is_idle and not _says(title, stem):
        parts.append(stem)
    name = "/".join(parts)
    if len(name) > _NAME_CHARS:
        name = "…" + name[1 - _NAME_CHARS :]
    return f"{name}: {title}" if name and title else name or title


def _says(text: str, part: str) -> bool:
    """Whether the words of `part` stand in `text`."""
    whole, wanted = (" ".join(re.findall(r"\w+", each.casefold())) for each in (text, part))
    return f" {wanted} " in f" {whole} "


def _title(name: str, headings: list[str]) -> tuple[str, bool]:
    """A title that fits, from which outer headings go first, and whether it has all of the nearest one."""
    path, _, title = name.casefold().partition(": ")
    own_names = {*path.split("/"), title, name.casefold(), ""}
    headings = [heading for heading in headings if heading.casefold() not in own_names]
    while len(headings) > 1 and len(": ".join([name, *headings])) > TITLE_CHARS:
        headings.pop(0)
    joined = ": ".join([name, *headings])
    return joined[:TITLE_CHARS].rstrip(), len(joined) <= TITLE_CHARS


def _front_matter(text: str) -> tuple[str, str]:
    """The text, in which the other fields stay, and the title."""
    matter = _FRONT_MATTER.match(text)
    if not matter or not (field := _TITLE_FIELD.search(matter[2])):
        return text, ""
    others = matter[2].replace(field[0], "").replace("\n#", "\n").lstrip("#")  # a comment is no heading
    return f"{others}\n{text[matter.end() :]}", field[1].strip().strip("\"'")


def sections_of(text: str, is_markdown: bool) -> Iterator[Section]:
    """Each heading with the text under it. A `#` in fenced code is no heading."""
    level, heading, lines, fence = 0, "", list[str](), ""
    for line in text.split("\n"):
        if marks := _FENCE.match(line):
            fence = marks[1] if not fence else "" if marks[1].startswith(fence) else fence
        if is_markdown and not fence and (match := _HEADING.match(line)):
            yield Section(level, heading, "\n".join(lines))
            words = match[2].split()
            level, lines = len(match[1]), []
            heading = " ".join(words[:-1] if words and not words[-1].strip("#") else words)
        else:
            lines.append(line)
    yield Section(level, heading, "\n".join(lines))


def _rows_spelt_out(text: str) -> Iterator[str]:
    """The lines, with each row of a table as a paragraph that names its columns."""
    header: list[str] | None = None
    for line, following in pairwise([*text.split("\n"), ""]):
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))]
        if "|" in line and _TABLE_RULE.fullmatch(following) and header is None:
            header = cells
        elif "|" not in line or header is None:
            header = None
            yield line
        elif _TABLE_RULE.fullmatch(line):
            yield "" if "|" in following else " ".join(header)
        elif not any(header) and "|" in following:  # Word marks no row as the header
            header = cells
        else:
            named = zip_longest(header, cells, fillvalue="")
            yield "; ".join(f"{name}: {cell}" if name else cell for name, cell in named if cell) + "\n"
