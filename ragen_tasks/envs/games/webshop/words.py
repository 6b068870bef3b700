"""The words that the reward looks for: colours in options, and nouns in titles.

Both lists are our own. tests/webshop/test_reference.py holds them to WebShop's verdicts on its small catalogue.
"""

import re
import unicodedata

from bm25s.stopwords import STOPWORDS_EN_PLUS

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


def folded(text: str) -> str:
    """In lower case, with each accent joined to its letter."""
    return unicodedata.normalize("NFC", text.lower())


def likely_nouns(title: str) -> list[str]:
    """With repeats. WebShop asks a tagger, which takes most capitalised words of a title for nouns."""
    words = _WORD.findall(folded(title))
    return [word for word in words if word.isalpha() and word not in _NOT_NOUNS and not _ADJECTIVE.fullmatch(word)]
