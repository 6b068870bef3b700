"""How the shop's text is shown, and how a label is recognised when a model writes it back."""

import re
import unicodedata
from functools import lru_cache

from ragen_tasks.data.escaping import valid_unicode

_BAR_BEFORE_BAR = re.compile(r"\|(?=\|)")
_SAME = {"&lt;": "<", "&gt;": ">", "&#91;": "[", "/": "|"}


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
