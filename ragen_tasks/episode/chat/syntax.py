"""How one model writes function calls, learnt from calls whose name, keys and values are known.

Every syntax is an opener, one or more calls with a separator between them, and a closer. A call is one of:

    a JSON object       <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
    a name and JSON     [TOOL_CALLS]add[ARGS]{"a": 1}
    a name and pairs    <function=add><parameter=a>1</parameter></function>   or   [add(a=1)]

The marks around these parts are whatever the samples have there. White space between marks is free.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from os.path import commonprefix
from typing import Any, NamedTuple

import regex

from ragen_tasks.episode.chat.values import read_json, read_literal

#: The name of a sample's calls. Ids that start with "probe" are known as a sample's too.
PROBE_NAME = "probe_tool"
_FIRST, _SECOND, _NUMBER, _TEXT, _AWKWARD_TEXT = "probe_a", "probe_b", 1234567, "probe_text", "<a> & 'b' \"c\"\n\\ é"

_TAG = r"<[^<>=\n]{1,48}[>=]|\[/?[A-Z_]{3,}\]"
_MARK = regex.compile(rf"{_TAG}|\w+|\S")
_NAME, _SPACE = r"[A-Za-z0-9_.-]{1,64}+", r"\s*+"

Marks = list[str]
_compiled = cache(regex.compile)


class ReadCall(NamedTuple):
    """A call, before its tool's schema is applied."""

    name: str
    arguments: dict[str, Any]
    are_bare: bool = False  # every value is a text, whatever it stands for


class _TextForm(NamedTuple):
    """How a value stands that is not escaped."""

    before: str  # between its key and itself
    after: str


class CallSyntax:
    """A `ValueError` says that the samples have no syntax of this kind.

    Args:
        write: Gives a reply with one call of `PROBE_NAME` for each mapping of arguments.
        usual: A reply with no call. Its marks say nothing of calls, and a backend may remove those that end it.
    """

    def __init__(self, write: Callable[[Sequence[Mapping[str, Any]]], str], usual: str = "") -> None:
        numbers = {_FIRST: _NUMBER, _SECOND: _NUMBER}
        once, twice = write([numbers]), write([numbers, numbers])
        start, end, self._keys_of_object = _place_of_call(once, numbers)
        self._has_pairs = not once[:end].endswith("}")
        own = len(self._learn_pairs(write, once[start:end], once[end:])) if self._has_pairs else 0  # of the last value
        before, after, usual_marks = marks_of(once[:start]), marks_of(once[end:])[own:], set(marks_of(usual))
        #: Whether a reply can have several calls.
        self.is_parallel = twice.count(_FIRST) == 2
        separator = _exactly(marks_of(twice[end : start - len(once)])[own:]) if self.is_parallel else "(?!)"

        # Only the innermost tag on each side is needed. Those beyond may be the prompt's, or end the turn.
        first, last = max(_places_of_tags(before), default=0), min(_places_of_tags(after), default=len(after) - 1)
        opener, last_mark = _exactly(before[first:]), _exactly(after[last:][:1])
        if after and (after[last] in usual_marks or not self._has_pairs):
            last_mark = rf"(?:{last_mark}|{_SPACE}\Z)"
        self._lead_in = regex.compile(f"(?r){any_start_of(before[:first][::-1], backwards=True)}")
        self._closer = _exactly(after[:last]) + last_mark + any_start_of(after[last + 1 :])

        has_tag = bool(_places_of_tags(before))
        head = self._head(opener, separator, has_tag)
        self._next = separator + _SPACE + head
        #: Matches where calls begin, up to the first one's arguments.
        self.start = (opener + _SPACE).removeprefix(_SPACE) + head
        marks = {*before, *after[: last + 1], *marks_of(once[start : once.index(_FIRST)])} - usual_marks
        #: Each of these is part of a call, wherever it stands.
        self.marks = {mark for mark in marks if regex.fullmatch(_TAG, mark)}
        if not (has_tag or self._keys_of_object) and any(map(str.isalpha, before)):  # it opens with words alone
            self.marks.add("".join(before))

    def without_lead_in(self, text: str) -> str:
        """The text before `start`, less the marks that belong to the calls."""
        return self._lead_in.sub("", text, count=1)

    def read(self, text: str, at: int, known_keys: Collection[str]) -> tuple[list[ReadCall], int]:
        """The calls whose `start` is at a place, and where they end. A `ValueError` tells the model what is wrong.

        Args:
            text: The reply.
            at: The place.
            known_keys: The tools' parameters. A value that seems to hold one of them was left open.
        """
        calls, begun = [], _match(self.start, text, at)
        while begun:
            if self._has_pairs:
                arguments, at = self._read_pairs(text, begun.end(), known_keys)
                calls.append(ReadCall(begun["name"], arguments, self._are_bare))
            else:
                value, at = read_literal(text, begun.end())
                calls.append(self._in_object(value) if self._keys_of_object else ReadCall(begun["name"], value))
            begun = _match(self._next, text, at)
        if not (closed := _match(self._closer, text, at)):
            raise ValueError(f"the call of {calls[-1].name} is not closed after its arguments")
        return calls, closed.end()

    def _head(self, opener: str, separator: str, has_tag: bool) -> str:
        """The pattern of one call up to its arguments."""
        if self._has_pairs:
            return f"(?P<name>{_NAME}){self._after_name}(?={self._key}|{self._closer}|{separator}{_SPACE}{_NAME})"
        if not self._keys_of_object:  # models differ from their templates in what follows the name
            return rf"(?P<name>{_NAME})(?:(?!{opener})[^{{}}=]){{0,80}}+(?=\{{)"
        if has_tag:
            return r"(?=\{)"
        # Only its keys tell a call, or the start of one, from an answer in JSON.
        name, arguments = (regex.escape(f'"{key}"') for key in self._keys_of_object)
        return rf'(?=\{{(?:[^{{}}]*(?:{arguments}|"arguments"){_SPACE}:|{_SPACE}{name}[^{{}}]*+\Z))'

    def _in_object(self, call: Mapping[str, Any]) -> ReadCall:
        name_key, key = self._keys_of_object
        name, arguments = call.get(name_key), call.get(key, call.get("arguments", {} if len(call) == 1 else None))
        if isinstance(arguments, str):  # as in OpenAI's API
            arguments = read_json(arguments or "{}")
        if not (isinstance(name, str) and regex.fullmatch(_NAME, name) and isinstance(arguments, dict)):
            raise ValueError(f'it needs a tool\'s name under "{name_key}", and an object under "{key}"')
        return ReadCall(name, arguments)

    def _learn_pairs(self, write: Callable[[Sequence[Mapping[str, Any]]], str], call: str, tail: str) -> Marks:
        """Find the marks around keys and values, and give those that follow a number."""
        _, opening, middle, between, _, _ = regex.split(f"{PROBE_NAME}|{_FIRST}|{_SECOND}|{_NUMBER}", call)
        empty = marks_of(write([{}]).rpartition(PROBE_NAME)[2])
        ending = marks_of(tail)
        closer = commonprefix([ending[::-1], empty[::-1]])  # noqa: RUF071 (these are no paths)
        after_name, after_value = empty[: len(empty) - len(closer)], ending[: len(ending) - len(closer)]
        before_key = marks_of(opening)[len(after_name) :]
        separator = marks_of(between)[len(after_value) :]
        separator = separator[: len(separator) - len(before_key)]

        self._forms: list[_TextForm] = []
        for value in (_AWKWARD_TEXT, _TEXT):
            before, is_unescaped, after = write([{_FIRST: value}]).partition(_FIRST)[2].partition(value)
            if not is_unescaped:
                break
            own = list(_MARK.finditer(after))[: len(marks_of(after)) - len(closer)]
            self._forms.append(_TextForm(before, after[: own[-1].end()] if own else ""))
        self._are_bare = any(form.before == middle for form in self._forms)
        quotes = (form.after for form in self._forms if regex.fullmatch(_TAG, form.after) and not after_value)
        self._quote = next(quotes, "")

        key = r"[^\n<>\"=(){}]" if before_key else r"[^\s<>\"'=,(){}]"
        middles = "|".join(_exactly(marks_of(text)) for text in (middle, *(form.before for form in self._forms)))
        self._key = f"{_exactly(before_key)}{'' if before_key else _SPACE}(?P<key>{key}{{1,128}}?)(?={middles})"
        self._after_name, self._separator = _exactly(after_name), _exactly(separator)
        self._around_literal = _exactly(marks_of(middle)), _exactly(after_value)
        return after_value

    def _read_pairs(self, text: str, at: int, known_keys: Collection[str]) -> tuple[dict[str, Any], int]:
        arguments: dict[str, Any] = {}
        while named := _match((self._separator if arguments else "") + self._key, text, at):
            key = named["key"].strip()
            if key in arguments:
                raise ValueError(f"it has the argument {key} twice")
            arguments[key], at = self._read_value(text, named.end(), key, known_keys)
        return arguments, at

    def _read_value(self, text: str, at: int, key: str, known_keys: Collection[str]) -> tuple[Any, int]:
        unclosed, next_key = ValueError(f"the value of {key} is not closed"), self._separator + self._key
        for before, after in self._forms:
            if opened := _match(_exactly(marks_of(before)), text, at):
                closed = self._end_of_value(text, opened.end(), _exactly(marks_of(after)).removeprefix(_SPACE))
                value = text[opened.end() : closed.start()] if closed else ""
                if not closed or _holds_a_key(value, next_key + _exactly(marks_of(before)), known_keys):
                    raise unclosed
                left, right = before[len(before.rstrip()) :], after[: -len(after.lstrip())]
                if value.startswith(left) and not value.endswith(right) and closed["key"] not in (None, *known_keys):
                    raise unclosed  # by its layout, that key is more of the value
                return value.removeprefix(left).removesuffix(right), closed.end()
        opening, closing = self._around_literal
        value, at = read_literal(text, _match(opening, text, at).end(), self._quote)
        if not (closed := _match(closing, text, at)):
            raise unclosed
        return value, closed.end()

    def _end_of_value(self, text: str, at: int, closing: str) -> Any:
        """An unescaped value may hold any mark. It ends where a key or a call follows, or else as late as it can."""
        ends = _compiled(f"{closing}(?=(?P<more>{self._separator}{self._key}|{self._next})|{self._closer})")
        end = ends.search(text, at)
        while end and end["more"] is None and (later := ends.search(text, end.end())):
            if _compiled(self.start).search(text, end.end(), later.end()):
                break
            end = later
        return end


def any_start_of(marks: Marks, backwards: bool = False) -> str:
    """A pattern for as many of the first marks as a text has. `backwards`, they are met from right to left."""
    pattern = ""
    for mark in reversed(marks):
        pattern = f"(?:{pattern}{_one(mark)}{_SPACE})?" if backwards else f"(?:{_SPACE}{_one(mark)}{pattern})?"
    return pattern


def marks_of(text: str) -> Marks:
    """The tags, words and other signs of a text."""
    return _MARK.findall(text)


def _one(mark: str) -> str:
    return _NAME if mark.startswith("probe") else regex.escape(mark)


def _exactly(marks: Marks) -> str:
    return "".join(_SPACE + _one(mark) for mark in marks)


def _match(pattern: str, text: str, at: int) -> Any:
    return _compiled(pattern).match(text, at)


def _places_of_tags(marks: Marks) -> list[int]:
    return [place for place, mark in enumerate(marks) if regex.fullmatch(_TAG, mark)]


def _holds_a_key(value: str, pattern: str, known_keys: Collection[str]) -> bool:
    keys = _compiled(pattern.removeprefix(_SPACE)).finditer(value)
    return any(key["key"] in known_keys or value.endswith("\n", 0, key.start()) for key in keys)


def _place_of_call(sample: str, arguments: Mapping[str, Any]) -> tuple[int, int, tuple[str, ...]]:
    """Where a call starts and ends. If it is one JSON object, also the keys of its name and its arguments."""
    before = sample[: sample.index(_FIRST)]
    end = sample.rindex(str(_NUMBER)) + len(str(_NUMBER))
    for brace in reversed([found.start() for found in regex.finditer(r"\{", before)]):
        with suppress(ValueError):
            value, length = json.JSONDecoder().raw_decode(sample[brace:])
            keys = tuple(key for part in (PROBE_NAME, arguments) for key in value if value[key] == part)
            if len(keys) == 2:
                return brace, brace + length, keys
            end = brace + length if value == arguments else end
    return before.rindex(PROBE_NAME), end, ()
