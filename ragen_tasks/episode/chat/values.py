"""The values of a call's arguments: how models spell them, and what a tool's schema makes of a text."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import regex

MAX_DEPTH = 32  # of lists and objects in an argument

_TOKEN = r"""(?P<string>"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')|[\w.+-]+|[\[\]{},:]"""
_PYTHON_ESCAPE = regex.compile(r"""\\(?:x([0-9a-f]{2})|U(00[01][0-9a-f]{5})|.)|\"""", regex.DOTALL)
_IN_JSON = {"True": "true", "False": "false", "None": "null", '"': '\\"', "\\'": "'"}


def read_json(text: str) -> Any:
    """A value that a transcript can hold, or a `ValueError`."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        value = json.loads(text, parse_constant=refuse, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    level = [value]
    for _ in range(min(MAX_DEPTH, 1 + text.count("[") + text.count("{"))):
        lists = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in lists for item in items]
    if level:
        raise ValueError("it is nested too deeply")
    # JSON can spell lone surrogates and infinite numbers, which cannot be stored.
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace"))


def read_literal(text: str, at: int = 0, quote: str = "") -> tuple[Any, int]:
    """The value that starts at a place, in JSON's or Python's spelling, and where it ends. Or a `ValueError`.

    With `quote`, a string may also stand unescaped between two of these marks, and a key needs no quotes.

    >>> read_literal("[None, 'a', {b: ~c~}] and so on", quote="~")
    ([None, 'a', {'b': 'c'}], 21)
    """
    if not quote and text.startswith("{", at):
        with suppress(json.JSONDecodeError, RecursionError):  # most are plain JSON
            end = json.JSONDecoder().raw_decode(text, at)[1]
            return read_json(text[at:end]), end
    mark = regex.escape(quote)
    marked = rf"{mark}(?P<marked>.*?){mark}|(?P<key>[^\[\]{{}},:\"']++)(?=:)|" if quote else ""
    pattern, depth = regex.compile(rf"\s*+({marked}{_TOKEN})", regex.DOTALL), 0
    tokens: list[str] = []
    while depth > 0 or not tokens:
        if not (token := pattern.match(text, at)):
            raise ValueError(f"its JSON breaks off at {text[at : at + 24]!r}")
        at, depth = token.end(), depth + (token[1] in ("[", "{")) - (token[1] in ("]", "}"))
        if token["string"]:
            tokens.append(f'"{_PYTHON_ESCAPE.sub(_json_escape, token["string"][1:-1])}"')
        elif quote and (token["key"] or token["marked"] is not None):
            tokens.append(json.dumps(token["key"] or token["marked"]))
        else:
            tokens.append(_IN_JSON.get(token[1], token[1]))
    try:
        return read_json(" ".join(tokens)), at
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is not valid ({error.msg})") from None


def typed(name: str, value: Any, schema: Mapping[str, Any], is_bare: bool = False) -> Any:
    """An argument as its tool's schema means it. A text becomes the value that it spells, if that fits better.

    Args:
        name: The argument's.
        value: As it was read.
        schema: The JSON Schema of all arguments.
        is_bare: Its syntax writes a string like any other value. So where both fit, `null` is no string.
    """
    if not isinstance(value, str):
        return value
    try:
        spelt, end = read_literal(value)
    except ValueError:
        return value
    if value[end:].strip():
        return value
    as_text, as_spelt = _misfit(name, value, schema), _misfit(name, spelt, schema)
    if is_bare and as_text == as_spelt == 0 and not isinstance(spelt, str):
        is_exact = isinstance(spelt, list | dict) or value in (json.dumps(spelt), str(spelt))  # "1.10" is not
        return spelt if is_exact else value
    return spelt if as_spelt < as_text else value


def _json_escape(found: Any) -> str:
    number = found[1] or found[2]
    return json.dumps(chr(int(number, 16)))[1:-1] if number else _IN_JSON.get(found[0], found[0])


def _misfit(name: str, value: Any, schema: Mapping[str, Any]) -> int:
    """0 if an argument fits, 2 if its type is wrong, and 1 for any other error."""
    from jsonschema import Draft202012Validator, validators  # slow to import, and most runs never need it
    from referencing import Registry

    def worst(errors: Iterable[Any]) -> int:
        return max(map(gravity, errors), default=0)

    def gravity(error: Any) -> int:
        if branches := {inner.relative_schema_path[0] for inner in error.context if inner.relative_schema_path}:
            # Of anyOf and oneOf, the closest branch counts.
            return min(
                worst(inner for inner in error.context if inner.relative_schema_path[0] == at) for at in branches
            )
        return 2 if error.validator == "type" and len(error.absolute_path) == 1 else int(bool(error.absolute_path))

    try:
        validator = validators.validator_for(schema, Draft202012Validator)(
            schema, registry=Registry()
        )  # fetches nothing
        return worst(validator.iter_errors({name: value}))
    except Exception:  # a schema that is not valid says nothing
        return 0
