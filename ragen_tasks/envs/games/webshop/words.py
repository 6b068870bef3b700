"""The shop's text: how it is shown, how a label that a model writes back is recognised, and what the reward looks for.

The lists of colours and of other words are our own. tests/webshop/test_reference.py checks them against WebShop.
"""

import re
import unicodedata
from functools import lru_cache

from bm25s.stopwords import STOPWORDS_EN_PLUS

from ragen_tasks.data.escaping import valid_unicode

_HUES = "red orange yellow green blue purple violet indigo pink brown black white grey gray"
_SHADES = """
    beige ivory cream khaki tan taupe camel coffee chocolate charcoal navy teal turquoise aqua mint olive lime blush
    burgundy maroon wine rose coral peach apricot magenta fuchsia lavender lilac plum mustard gold silver bronze copper
"""
_TONES_AND_PRINTS = "dark light heather camo christmas"

#: In alphabetical order, which decides what a value with several colours stands for.
COLOURS = tuple(sorted(f"{_HUES} {_SHADES} {_TONES_AND_PRINTS}".split()))

_WORD = re.compile(r"[^\W_]+")
_ADJECTIVE = re.compile(r".{4,}(?:able|ible|ous|ful|arian)")
_OTHER_WORDS = "upon without per full new double based"
_NOT_NOUNS = frozenset([*STOPWORDS_EN_PLUS, *_OTHER_WORDS.split()]) - {"t"}  # as in T-shirt

_BAR_BEFORE_BAR = re.compile(r"\|(?=\|)")
_SAME = {"&lt;": "<", "&gt;": ">", "&#91;": "[", "/": "|"}


def folded(text: str) -> str:
    """In lower case, with each accent joined to its letter."""
    return unicodedata.normalize("NFC", text.lower())


def likely_nouns(title: str) -> list[str]:
    """With repeats. WebShop asks a tagger, which takes most capitalised words of a title for nouns."""
    words = _WORD.findall(folded(title))
    return [word for word in words if word.isalpha() and word not in _NOT_NOUNS and not _ADJECTIVE.fullmatch(word)]


def shown(text: str) -> str:
    """On one line, and without `||`, which would split the action that quoted it."""
    return _BAR_BEFORE_BAR.sub("| ", " ".join(text.splitlines()))


@lru_cache(maxsize=1 << 14)
def label_key(label: str) -> str:
    """Equal for all spellings of a label: in any letter case, spacing and Unicode form, and with a prompt's escapes."""
    key = valid_unicode(label).casefold()
    for spelling, mark in _SAME.items():
        key = key.replace(spelling, mark)
    return " ".join(re.sub(r"([|<>])", r" \1 ", unicodedata.normalize("NFC", key)).split())
