"""The passages that come with a question, and which of them support its answer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.data.passages import Passage
from ragen_tasks.errors import InputError

_DPR_KEYS = ("positive_ctxs", "negative_ctxs", "hard_negative_ctxs", "ctxs")
PASSAGE_KEYS = (
    *("paragraphs", "contexts", "context", "supporting", "supporting_facts", "question_decomposition", *_DPR_KEYS),
    *("entitypages", "searchresults", "entity_pages", "search_results"),  # TriviaQA's, which are not read
)


def own_passages(row: Mapping[str, Any], place: str) -> list[Passage]:
    """A row's passages, supporting and distracting. A row that has only the supporting ones has none."""
    with _laid_out(place):
        return [passage for passage, _ in _labelled(row) if passage.text]


def supporting_passages(row: Mapping[str, Any], place: str) -> list[Passage]:
    """Those that the row labels as supporting. Where it names a title but lacks the passage, the text is empty."""
    with _laid_out(place):
        labelled = list(_labelled(row))
        found = [passage for passage, supports in labelled if supports]
        found += [_passage(*pair) for pair in row.get("supporting") or ()]

        by_title = {passage.title: passage for passage, _ in labelled}
        facts = _lookup(row, "supporting_facts") or ()  # HotpotQA and 2Wiki: a title for each sentence
        titles = facts["title"] or () if isinstance(facts, dict) else [title for title, _ in facts]
        found += [by_title.get(named.title, named) for named in (_passage(title, "") for title in titles)]

        steps = _lookup(row, "question_decomposition") or ()  # FlashRAG's MuSiQue
        found += [_paragraph(step["support_paragraph"]) for step in steps if step.get("support_paragraph")]
        return list(dict.fromkeys(found))


def without_passages(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row, less the lists of passages that it has at its top or under `metadata`."""
    kept = {key: value for key, value in row.items() if not (key in PASSAGE_KEYS and isinstance(value, list | dict))}
    if isinstance(kept.get("metadata"), dict):
        kept["metadata"] = without_passages(kept["metadata"])
    return kept


def _labelled(row: Mapping[str, Any]) -> Iterator[tuple[Passage, bool]]:
    for key in ("paragraphs", "contexts"):  # MuSiQue, IRCoT
        if isinstance(items := _lookup(row, key), list):
            for item in items:
                yield _paragraph(item), isinstance(item, dict) and bool(item.get("is_supporting"))

    for key in _DPR_KEYS:  # the first positive is the labelled one, and the others only hold the answer's words
        for rank, item in enumerate(row[key] if isinstance(row.get(key), list) else ()):
            if isinstance(item, dict) and item.get("text"):
                yield _paragraph(item), key == "positive_ctxs" and rank == 0

    context = _lookup(row, "context")  # HotpotQA and 2Wiki: pairs, or by column as on the hub and in FlashRAG
    if isinstance(context, str):
        yield _passage(str(row.get("title") or "").replace("_", " "), context), _is_squad(row)
    if isinstance(context, dict):
        context = list(
            zip(context["title"] or (), context.get("sentences") or context.get("content") or (), strict=True)
        )
    if isinstance(context, list):
        for item in context:
            yield _passage(*item) if isinstance(item, list | tuple) else _paragraph(item), False


def _is_squad(row: Mapping[str, Any]) -> bool:
    """Its answers are spans of its context."""
    answers = row.get("answers")
    spans = answers if isinstance(answers, list) else [answers]
    return any(isinstance(span, dict) and "answer_start" in span for span in spans)


def _lookup(row: Mapping[str, Any], key: str) -> Any:
    """FlashRAG keeps a set's own fields under `metadata`."""
    metadata = row.get("metadata")
    return row.get(key) or (metadata.get(key) if isinstance(metadata, dict) else None)


def _paragraph(item: Any) -> Passage:
    if isinstance(item, str):
        return _passage("", item)
    return _passage(item.get("title") or "", item["paragraph_text" if "paragraph_text" in item else "text"])


def _passage(title: str, text: str | list[str]) -> Passage:
    if not isinstance(text, str):
        text = " ".join(sentence.strip() for sentence in text)
    return Passage(valid_unicode(title.strip()), valid_unicode(text.strip()))


@contextmanager
def _laid_out(place: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{place}: its passages or supporting facts are in no layout that we know ({error!r}). "
            'Write them as "paragraphs": [{"title": ..., "text": ..., "is_supporting": true}], or remove them.'
        ) from None
