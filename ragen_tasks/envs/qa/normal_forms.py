"""The words of an answer, without the differences that do not count."""

import re
import string
import unicodedata
from decimal import Decimal

import regex

from ragen_tasks.data.scripts import INVISIBLE, UNSPACED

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
