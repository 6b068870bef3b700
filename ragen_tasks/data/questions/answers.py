"""The gold answers in a cell of a question file."""

import ast
import datetime
import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal

import regex

from ragen_tasks.data.escaping import valid_unicode
from ragen_tasks.errors import InputError

#: Where SQuAD, TriviaQA, KILT, IRCoT and verl keep the answers within an object.
_KEYS = ("text", "value", "aliases", "answer", "answers", "spans", "number", "target", "ground_truth")
_KILT_EVIDENCE = {"provenance", "meta"}
_SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!")
_MARKER = re.compile(r"<\|\w*(?:split|sep)\w*\|>|<sep>|\[SEP\]")

_QUOTED = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
#: Outside quoted text: what NumPy prints around a value, and the spaces that it prints in place of commas.
_NUMPY = re.compile(rf"({_QUOTED})(\s+(?=['\"]))?|(\}}\s+(?=\{{))|\b(?:array|np\.\w+)(?=\()|,\s*dtype=[\w<']+")


def answers_in(cell: Any, separator: str | Literal[False] | None = None) -> list[str]:
    """Each answer as text.

    Args:
        cell: Text, a number, a date, a list or an object, or one of these as JSON, Python or NumPy prints it.
        separator: What stands between answers within a text. A marker such as `<|answer_split|>` always does.

    >>> answers_in("['Oslo' 'Christiania']"), answers_in({"text": [1990.0]}), answers_in("a; b", ";")
    (['Oslo', 'Christiania'], ['1990'], ['a', 'b'])
    """
    texts = [part for text in _texts(cell) for part in _MARKER.split(text)]
    if separator is not False:
        texts = [final for text in texts for final in _final_answers(text)]
    if separator:
        texts = [part for text in texts for part in text.split(separator)]
    return [valid_unicode(text.strip()) for text in texts if text.strip()]


def unprinted(cell: Any) -> Any:
    """The list or object that a text spells, as after a table went through CSV. Anything else stays as it is.

    >>> unprinted("{'spans': array(['a'], dtype=object)}"), unprinted("[0, 1]"), unprinted("[REC]")
    ({'spans': ['a']}, '[0, 1]', '[REC]')
    """
    if not isinstance(cell, str) or not re.match(r"""\s*(\[\s*\]\s*$|(array\()?[\[({].*['"])""", cell, re.DOTALL):
        return cell
    for parse in (json.loads, _python_literal):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, set):  # whose order would differ from run to run
            return sorted(value, key=str)
        return value if isinstance(value, list | tuple | dict) else cell
    return cell


def _final_answers(text: str) -> list[str]:
    """Of a worked solution, as GSM8K and MATH end one. Any other text is itself the answer."""
    if found := re.search(r"(?:^|\s)####\s*(\S[^\n]*?)\s*\Z", text):
        return [found[1], re.sub(r"(?<=\d),(?=\d{3})", "", found[1])]
    boxes = regex.findall(r"\\boxed(\{((?:[^{}]++|(?1))*)\})", text) if "\\boxed" in text else []
    return [boxes[-1][1]] if boxes else [text]


def _python_literal(text: str) -> Any:
    def without_numpy(match: re.Match[str]) -> str:
        quoted, space, between_objects = match.groups()
        return "}," if between_objects else (quoted or "") + ("," if space else "")

    return ast.literal_eval(_NUMPY.sub(without_numpy, text.strip()))


def _texts(cell: Any) -> Iterator[str]:
    value = unprinted(cell)
    if isinstance(value, Mapping):
        fields = {str(key).lower(): field for key, field in value.items()}
        if known := [fields[key] for key in _KEYS if key in fields]:
            yield from (text for field in known for text in _texts(field))
        elif isinstance(cell, str):  # the answer is itself JSON
            yield cell
        elif fields.keys() - _KILT_EVIDENCE:
            raise InputError(f"the answer {value!r:.200} is in no layout that we know. Write text or a list of texts.")
    elif isinstance(value, list | tuple):
        if sum(isinstance(item, list | tuple) for item in value) > 1:
            raise InputError(f"the answer {value!r:.200} has several parts. Write one list, of which any is right.")
        yield from (text for item in value for text in _texts(item))
    else:
        yield from _spellings(value)


def _spellings(value: Any) -> list[str]:
    """A value that is not text has lost its spelling, so each usual one is right."""
    if value is None or (isinstance(value, float) and math.isnan(value)) or value in _SPREADSHEET_ERRORS:
        return []
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, float):
        return [f"{Decimal(f'{value:.15g}'):f}"]  # the digits that a spreadsheet shows
    if isinstance(value, datetime.datetime) and value.time() != datetime.time():
        return [str(value)]
    if isinstance(value, datetime.date):
        return [f"{value:%Y-%m-%d}", f"{value.day} {value:%B %Y}", f"{value:%B} {value.day}, {value.year}"]
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value)]
