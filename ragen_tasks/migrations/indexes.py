"""Release 0.1.0 cut documents by other rules. Its indexes and its servers record no `passage_chars`."""

from collections.abc import Iterator

from ragen_tasks.data.cutting import TITLE_CHARS, Document, as_words, pieces, sections_of
from ragen_tasks.data.documents import TEXT_SUFFIXES, Cutting
from ragen_tasks.data.passages import Passage


def recorded_cutting(passage_chars: int | None) -> Cutting:
    """How the documents of an index or a server were cut."""
    if passage_chars:
        return Cutting.at(passage_chars)
    return Cutting(None, _passages_of, TEXT_SUFFIXES, advice="For more, build a new index.")


def _passages_of(document: Document) -> Iterator[Passage]:
    """Titled with the document's name and the nearest heading."""
    name = as_words(document.path.stem)
    for _, heading, body in sections_of(document.text, document.is_markdown):
        title = f"{name}: {heading}" if heading and heading.casefold() != name.casefold() else heading or name
        if len(title) > TITLE_CHARS:
            title, body = title[:TITLE_CHARS].rstrip(), f"{heading}\n\n{body}"
        yield from (Passage(title, piece) for piece in pieces(body.strip() or heading))
