"""The reward for a conclusion."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_VERDICTS = ("yes", "no", "noanswer")


def normalize(answer: str) -> str:
    """SQuAD's normal form: lower case, with no ASCII punctuation, articles or extra spaces.

    An accent also counts the same as one character with its letter, or as a second one.
    """
    composed = unicodedata.normalize("NFC", answer.lower())
    return " ".join(_ARTICLES.sub(" ", composed.translate(_PUNCTUATION)).split())


def exact_match(answer: str, gold_answers: Iterable[str]) -> bool:
    """Whether `answer` equals any gold answer in normal form.

    A gold answer such as "The The" has an empty normal form, which "?" would match, so it is compared as written.
    """
    normal = normalize(answer)
    if not normal:
        return any(answer.lower().split() == gold.lower().split() for gold in gold_answers)
    return any(normal == normalize(gold) for gold in gold_answers)


def token_f1(answer: str, gold_answers: Iterable[str]) -> float:
    """The best F1 over the gold answers, between the words of their normal forms.

    As in HotpotQA's and FlashRAG's scorers, a yes or no on either side is all or nothing, so "yes no" earns 0.

    >>> token_f1("the Eiffel Tower, Paris", ["Paris", "Eiffel Tower"])
    0.8
    """
    return max((_f1(answer, gold) for gold in gold_answers), default=0.0)


def _f1(answer: str, gold: str) -> float:
    said, wanted = normalize(answer), normalize(gold)
    if not said or said in _VERDICTS or wanted in _VERDICTS:
        return float(exact_match(answer, [gold]))
    words, gold_words = Counter(said.split()), Counter(wanted.split())
    return 2 * (words & gold_words).total() / (words.total() + gold_words.total())
