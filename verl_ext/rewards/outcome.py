"""The reward for a conclusion."""

import re
import string
from collections.abc import Iterable

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def normalize(answer: str) -> str:
    """SQuAD's normal form: lower case, with no ASCII punctuation, articles or extra spaces."""
    return " ".join(_ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split())


def exact_match(answer: str, gold_answers: Iterable[str]) -> bool:
    """Whether `answer` equals any gold answer in normal form.

    A gold answer such as "The The" has an empty normal form, which "?" would match, so it is compared as written.
    """
    normal = normalize(answer)
    if not normal:
        return any(answer.lower().split() == gold.lower().split() for gold in gold_answers)
    return any(normal == normalize(gold) for gold in gold_answers)
