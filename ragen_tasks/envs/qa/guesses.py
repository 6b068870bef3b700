"""What can be scored from a question's own words, with no search and no knowledge. The rules are for English."""

import re
from collections.abc import Callable

from ragen_tasks.data.questions.question import Question
from ragen_tasks.envs.qa.scores import Normalization, scores_of

_YES_OR_NO = re.compile(r"(is|are|was|were|do|does|did|has|have|had|can|could|will|would)\b", re.IGNORECASE)


def names(question: str) -> str:
    """The capitalised words, which often share some with the answer. "yes" where the question asks for a yes or no.

    >>> names("Who is the father of Anne of Denmark?"), names("Is Oslo in Sweden?")
    ('Anne Denmark', 'yes')
    """
    if _YES_OR_NO.match(question) and " or " not in question:
        return "yes"
    return " ".join(word.strip("?,") for word in question.split()[1:] if word[0].isupper())


def last_option(question: str) -> str:
    """What follows the last "or". With no choice on offer, it is `names`.

    >>> last_option("Which came out first, Metropolis or The Third Man?")
    'The Third Man'
    """
    _, has_choice, last = question.rpartition(" or ")
    return last.strip("? ") if has_choice else names(question)


def guessed(rule: Callable[[str], str], question: Question, normalization: Normalization) -> dict[str, float]:
    """The scores of answering each part of a question by `rule`."""
    return scores_of("; ".join(rule(part.text.replace(";", " ")) for part in question.parts), question, normalization)
