"""The word lists of the reward."""

import re

_HUES = "red orange yellow green blue purple violet indigo pink brown black white grey gray"
_SHADES = """
    beige ivory cream khaki tan taupe camel coffee chocolate charcoal navy teal turquoise aqua mint olive lime
    burgundy maroon wine rose coral peach apricot magenta fuchsia lavender lilac plum mustard gold silver bronze copper
"""
_TONES = "dark light heather"

#: In alphabetical order, which decides what a value with several colours stands for.
COLOURS = tuple(sorted(f"{_HUES} {_SHADES} {_TONES}".split()))

_FUNCTION_WORDS = """
    a an and are as at be but by for from in into is it no not of on or per that the this to up with without you your
"""
_NOT_NOUNS = frozenset(_FUNCTION_WORDS.split())
_WORD = re.compile(r"[^\W_]+")


def title_words(title: str) -> list[str]:
    return [word for word in _WORD.findall(title.lower()) if word not in _NOT_NOUNS and not word.isdigit() and len(word) > 1]
