"""How an answer compares with the gold answers, once the differences that do not count are removed."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import Literal

import regex

from ragen_tasks.data.questions.question import SEPARATOR, Question
from ragen_tasks.retrieval.terms import INVISIBLE, UNSPACED

Normalization = Literal["squad", "strict"]

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = ("a", "an", "the")
_ARTICLE = re.compile(rf"\b(?:{'|'.join(_ARTICLES)})\b")

_LETTER = rf"[[\p{{L}}\p{{M}}]--{UNSPACED}]"
_ALPHANUMERIC = rf"[{_LETTER}\p{{N}}]"

#: Applied in order, before Unicode's NFKC, which would make 102 of 10² and 11/2 of 1½.
_TYPOGRAPHY = [
    (regex.compile(pattern, regex.V1), replacement)
    for pattern, replacement in (
        (INVISIBLE, ""),
        (r"\p{Dash}", "-"),
        (r"[\u2018-\u201b\u02bb\u02bc\u00b4\u2032`]", "'"),
        (r"(?<=\d)(?=[\p{No}\u207b])", " "),
        (r"\u2044", "/"),
        (r"(?<=\d)[\u00a0\u2009\u202f'](?=\d{3}(?!\d))", ""),  # thousands, as French and Swiss write them
        (r"-(\p{Sc})(?=\d)", r"\1-"),
    )
]
_WITHIN_A_WORD = regex.compile(rf"(?<={_LETTER})[-'._&/](?={_ALPHANUMERIC})|(?<=\d)[-'](?={_LETTER})", regex.V1)
_WORD = regex.compile(
    rf"""
      (?P<sign>(?<![{_ALPHANUMERIC})%])[-+])?
      (?P<number>\d++(?:[.,]\d++)*+|(?<![{_ALPHANUMERIC}.])\.\d++)
      (?P<exponent>e[-+]?\d{{1,2}}(?!{_ALPHANUMERIC}))?
      (?P<unit>{_ALPHANUMERIC}*+\+*+(?!\d)|{_ALPHANUMERIC}*+)
    | {_LETTER}{{1,2}}-(?![^\s.,;)])              # a grade or a blood type
    | {_LETTER}{_ALPHANUMERIC}*+(?:\.\d++)*+[+\#]*+  # C++ and C# are not C
    | {UNSPACED}\p{{M}}*+
    | [<>](?==?\ ?-?\d)=?
    | [[\p{{S}}\p{{N}}]--[$<=>^|~\u00b0\u00a9\u00ae]]
    """,
    regex.V1 | regex.VERBOSE,
)
#: Ways to write one number, each with its thousands separator and its decimal mark. The first that fits is meant.
_NOTATIONS = [
    (re.compile(r"\d*\.?\d+"), ",", "."),
    (re.compile(r"[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?"), ",", "."),
    (re.compile(r"\d+,\d\d?|0,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?"), ".", ","),
]
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def squad_words(answer: str) -> list[str]:
    """SQuAD's normal form: lower case, with no ASCII punctuation or articles, and with accents composed."""
    composed = unicodedata.normalize("NFC", answer.lower())
    return _ARTICLE.sub(" ", composed.translate(_ASCII_PUNCTUATION)).split()


def strict_words(answer: str, join: bool = False) -> list[str]:
    """Like SQuAD's, but a number is spelt by its value, signs and symbols count, and typography does not.

    In a script without spaces, each letter is a word.

    Args:
        answer: Any text.
        join: Whether a hyphen, apostrophe or full stop within a word is dropped. Otherwise it separates two words.

    >>> strict_words("The C++ e-mail of 1,990.0 at -5"), strict_words("U.S. e-mail", join=True)
    (['c++', 'e', 'mail', 'of', '1990', 'at', '-5'], ['us', 'email'])
    """
    for pattern, replacement in _TYPOGRAPHY:
        answer = pattern.sub(replacement, answer)
    text = unicodedata.normalize("NFKC", answer).casefold()
    if join:
        text = _WITHIN_A_WORD.sub("", text)
    words = " ".join(_number(match) if match["number"] else match[0] for match in _WORD.finditer(text)).split()
    return [word for word in words[:-1] if word not in _ARTICLES] + words[-1:]  # "Vitamin A" ends in no article


def _number(match: regex.Match[str]) -> str:
    for notation, thousands, point in _NOTATIONS:
        if notation.fullmatch(match["number"]):
            digits = match["number"].replace(thousands, "").replace(point, ".")
            value = Decimal(f"{match['sign'] or ''}{digits}{match['exponent'] or ''}")
            whole, _, fraction = f"{value or Decimal(0):f}".partition(".")
            return f"{whole}.{fraction}".rstrip("0").rstrip(".") + match["unit"]
    return match[0].replace(",", " ")  # a version, a date or a list


#: An answer gets its best score under any reading, so "e-mail" is both "email" and "e mail".
_READINGS: dict[Normalization, list[Callable[[str], list[str]]]] = {
    "squad": [squad_words],
    "strict": [strict_words, partial(strict_words, join=True)],
}


def answer_scores(answer: str | None, gold_answers: Sequence[str], normalization: Normalization) -> dict[str, float]:
    """`em`, `f1` and `contains`, each the best over the gold answers.

    Args:
        answer: The final answer. None scores 0.
        gold_answers: Any of them is right.
        normalization: `squad` for published sets, and `strict` where numbers and symbols must keep their meaning.

    >>> answer_scores("the Eiffel Tower, Paris", ["Paris", "Eiffel Tower"], "squad")
    {'em': 0.0, 'f1': 0.8, 'contains': 1.0}
    >>> [answer_scores("125", ["12.5"], normalization)["em"] for normalization in ("squad", "strict")]
    [1.0, 0.0]
    """
    best = {"em": 0.0, "f1": 0.0, "contains": 0.0}
    if answer is None:
        return best
    for words_of in _READINGS[normalization]:
        words = words_of(answer)
        for gold in gold_answers:
            if gold_words := words_of(gold):
                scores = _compare(words, gold_words)
            else:  # "The The" has an empty normal form, which "?" would match, so it is compared as written
                scores = dict.fromkeys(best, float(answer.lower().split() == gold.lower().split()))
            best = {name: max(best[name], scores[name]) for name in best}
    return best


def scores_of(answer: str | None, question: Question, normalization: Normalization) -> dict[str, float]:
    """`answer_scores` of a final answer. Of joined questions they are means, and `em_sum` and `f1_sum` sums.

    The answer is then split at semicolons and scored by position. A missing part scores 0, and surplus parts count as
    part of the last.
    """
    if not question.objectives:
        return answer_scores(answer, question.answers, normalization)
    last = len(question.objectives) - 1
    parts = [] if answer is None else SEPARATOR.split(answer)
    if len(parts) > last:
        parts[last:] = [" ".join(filter(None, parts[last:]))]
    each = [answer_scores(part, own.answers, normalization) for part, own in zip_longest(parts, question.objectives)]
    means = {name: fmean(scores[name] for scores in each) for name in each[0]}
    return means | {f"{name}_sum": sum(scores[name] for scores in each) for name in ("em", "f1")}


def _compare(words: list[str], gold_words: list[str]) -> dict[str, float]:
    """As in HotpotQA's and FlashRAG's scorers, a yes or no on either side makes F1 all or nothing."""
    em = float(words == gold_words)
    shared = (Counter(words) & Counter(gold_words)).total()
    is_verdict = words in _VERDICTS or gold_words in _VERDICTS
    return {
        "em": em,
        "f1": em if is_verdict else 2 * shared / (len(words) + len(gold_words)),
        "contains": float(f" {' '.join(gold_words)} " in f" {' '.join(words)} "),
    }
