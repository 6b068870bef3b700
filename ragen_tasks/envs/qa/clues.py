"""What the teacher takes from passages that it was shown: queries to try next, and sentences to keep."""

import re
from collections.abc import Iterable, Iterator, Sequence

import regex

from ragen_tasks.envs.qa.scores import strict_words
from ragen_tasks.retrieval import Passage
from ragen_tasks.retrieval.terms import UNSPACED

_TWO_LETTERS = regex.compile(rf"[\w--{UNSPACED}]{{2}}", regex.V1)
# An initial or a title such as "Dr." ends no sentence.
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+|(?<=[\u3002\uff01\uff1f])")


def mentions(text: str, phrase: str) -> bool:
    """Whether `phrase` stands in `text` as whole words, in any letter case.

    >>> mentions("Born in 1987 in Oslo.", "oslo"), mentions("Born in 1987 in Oslo.", "87")
    (True, False)
    """
    text, phrase = text.casefold(), " ".join(phrase.casefold().split())
    at = text.find(phrase) if phrase else -1
    while at >= 0:
        end = at + len(phrase)
        if not (_splits_a_word(text, at) or _splits_a_word(text, end)):
            return True
        at = text.find(phrase, at + 1)
    return False


def _splits_a_word(text: str, at: int) -> bool:
    return at > 0 and bool(_TWO_LETTERS.match(text, at - 1))


def name_of(passage: Passage) -> str:
    """Its title, less a qualifier such as Wikipedia's "(film)"."""
    return passage.title.partition(" (")[0]


def queries(question: str, missing: Sequence[Passage], read: Sequence[Passage]) -> Iterator[list[str]]:
    """Queries to try, the best first. Each is given as its parts, which may be used only if they are in view.

    Args:
        question: As it was asked.
        missing: The supporting passages that have not been found. There are none if the file labels none.
        read: The passages to go on from.
    """
    names = [name for passage in missing if (name := name_of(passage))]
    yield from ([name] for name in names)
    yield from ([name, question] for name in names)
    yield [question]
    wanted = " ".join(f"{passage.title} {passage.text}" for passage in missing) or question
    yield from ([sentence] for sentence in _closest_first(_sentences(read), wanted))


def finding(passage: Passage, question: str, phrases: Iterable[str]) -> str:
    """The sentence that is closest to the question, and the first that mentions each of `phrases`."""
    sentences = _sentences([passage])
    kept = set(_closest_first(sentences, question)[:1])
    for phrase in phrases:
        kept.update([sentence for sentence in sentences if mentions(sentence, phrase)][:1])
    text = " ".join(sentence for sentence in sentences if sentence in kept)
    return f"{passage.title}: {text}" if passage.title and not mentions(text, name_of(passage)) else text


def _sentences(passages: Iterable[Passage]) -> list[str]:
    return [sentence for passage in passages for sentence in _SENTENCE_END.split(passage.text) if sentence]


def _closest_first(sentences: Sequence[str], text: str) -> list[str]:
    words = set(strict_words(text))
    return sorted(sentences, key=lambda sentence: -sum(map(len, words.intersection(strict_words(sentence)))))
