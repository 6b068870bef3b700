"""The terms by which a text is searched and compared."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Literal

import regex
import Stemmer

Terms = Literal["english", "any_script"]

#: A letter of a script that puts no spaces between words, as a class in the `regex` package's V1 syntax.
UNSPACED = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}"
    r"\p{Tai_Tham}\p{Tai_Le}\p{New_Tai_Lue}\p{Javanese}\p{Balinese}]&&[\p{L}\p{Nl}]]"
)
#: Zero-width spaces and joiners, soft hyphens, direction marks, variation selectors and byte-order marks.
INVISIBLE = r"\p{Default_Ignorable_Code_Point}"

_PAIRED = rf"[{UNSPACED}\p{{Hangul}}]"  # Korean has spaces, but its particles are part of the word
_TOKEN = regex.compile(rf"(?P<run>(?:{_PAIRED}\p{{M}}*+)++)|[[\p{{L}}\p{{M}}\p{{N}}_]--{_PAIRED}]++", regex.V1)
_LETTER = regex.compile(r".\p{M}*+")
_INVISIBLE = regex.compile(rf"[{INVISIBLE}\u0640]")  # and Arabic's stretching stroke
#: Marks that writers may leave out. In Indic scripts they are vowels, and stay.
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{Mn}+")
#: Passages seldom have them, so BM25 would take them for a question's most telling terms.
_CHINESE_INTERROGATIVES = re.compile(
    "[为為]?什[么麼]|怎[么麼]?[样樣]|怎[么麼]|如何|多少|哪[个個些里裡种種]?|[谁誰吗嗎]"
)
_STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_STEMMERS = {"CYRILLIC": "russian", "ARABIC": "arabic", "GREEK": "greek", "DEVANAGARI": "hindi", "TAMIL": "tamil"}


def english_terms(text: str, stop_words: Collection[str] = ()) -> list[str]:
    """The English stems of the words. Scores on the published tasks rest on exactly these."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower())
    return [_stem(word, "english") for word in words if word not in stop_words]


def any_script_terms(text: str, stop_words: Collection[str] = ()) -> list[str]:
    """Like `english_terms` on ASCII. A word counts with and without its accents, and unspaced text by letter pairs.

    >>> any_script_terms("Cafés"), any_script_terms("青石港")
    (['café', 'cafe'], ['青', '青石', '石', '石港', '港'])
    """
    if text.isascii():
        return english_terms(text, stop_words)
    plain = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    terms: list[str] = []
    for token in _TOKEN.finditer(_CHINESE_INTERROGATIVES.sub(" ", plain)):
        if token["run"]:
            terms += _pairs(token[0])
        elif token[0] not in stop_words:
            terms += _forms(token[0])
    return terms


def terms_for(texts: Iterable[str]) -> Terms:
    """`english`, unless over a twentieth of the characters are not ASCII."""
    sample = "".join(texts)
    return "english" if len(sample.encode("ascii", "ignore")) >= 0.95 * len(sample) else "any_script"


def _pairs(run: str) -> list[str]:
    """Each two neighbouring letters. A Han or Hangul letter can be a word, so it counts alone too."""
    letters, terms = _LETTER.findall(run), []
    for letter, following in pairwise([*letters, ""]):
        if len(letters) == 1 or unicodedata.name(letter[0], "").startswith(("CJK", "HANGUL")):
            terms.append(letter)
        if following:
            terms.append(letter + following)
    return terms


@lru_cache(maxsize=2**16)
def _forms(word: str) -> tuple[str, ...]:
    bare = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word))).translate(_STROKES)
    language = _STEMMERS.get(unicodedata.name(word[0], "").partition(" ")[0], "english")
    return tuple(dict.fromkeys(_stem(form, language) for form in (word, bare)))


@lru_cache(maxsize=2**16)
def _stem(word: str, language: str) -> str:
    return str(Stemmer.Stemmer(language, 0).stemWord(word))  # threads may not share a stemmer
