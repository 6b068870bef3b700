"""Keeping keys out of messages and records."""

import logging
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from ragen_tasks.errors import InputError

_SHORTEST_SECRET = 6  # a shorter value is hidden only inside an address, since it could be any word or number

_URL = re.compile(r"\b[a-z][a-z0-9+]{1,9}://[^\s\"'<>]+", re.IGNORECASE)
_USER = re.compile(r"(?<=://)([^/?#]*)@")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")
#: A field of a query, or a command's flag, with its value.
_KEY_FIELD = re.compile(
    r"(?:[?&]|(?:^|\s)--?)[\w-]*(?:key|token|secret|password|passwd|pwd|auth|sig|signature|credential)[= ](?![$-])\S"
    r"|[?&]code=(?!\$)|[?&][\w-]+=(?=[\w%-]*\d)[\w%-]{24}",
    re.IGNORECASE,
)


def refuse_secrets(setting: str, text: str) -> None:
    """Validates a setting that holds an address or a command. Results record settings, and verl prints them."""
    passwords = [user.rpartition(":")[2] for user in _USER.findall(text) if ":" in user or text.startswith("http")]
    if _KEY_FIELD.search(text) or not all(map(_VARIABLE.fullmatch, passwords)):
        raise ValueError(
            f"{setting}: settings are printed and saved, so they may hold no key or password. Put it into an "
            "environment variable, and write $NAME in its place"
        )


def with_variables(url: str) -> str:
    """An address with the value of each $NAME in it. HTTP clients' logs then show *** for those."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(f"{public_url(url)} needs the environment variable {found[1]}, which is not set.")
        return quote(os.environ[found[1]], safe="")

    def mask(record: logging.LogRecord) -> bool:
        record.msg, record.args = hide(record.getMessage(), secrets_in("", variables_in(url))), ()
        return True

    for client in ("httpx2", "mcp.client.streamable_http") if variables_in(url) else ():
        logging.getLogger(client).addFilter(mask)  # they log each request's address
    return _VARIABLE.sub(value, url)


def variables_in(url: str) -> list[str]:
    """The values that `with_variables` puts in."""
    return [os.environ.get(name, "") for name in _VARIABLE.findall(url)]


def public_url(url: str) -> str:
    """An address without its user and password, and with *** for each value of its query."""
    address, mark, query = _USER.sub("", url, count=1).partition("?")
    fields = [f"{field.partition('=')[0]}=***" if "=" in field else "***" for field in query.split("&") if field]
    return address + mark + "&".join(fields)


def secrets_in(url: str, keys: Iterable[str] = ()) -> list[str]:
    """The keys, and an address's user, password and query values, as a server may repeat them. The longest first."""
    values = [text for key in keys for text in (key, key.rpartition(" ")[2])]  # also without "Bearer "
    values += [field.split("=", 1)[-1] for field in url.partition("?")[2].split("&")]
    if user := _USER.search(url):
        values += [*user[1].split(":", 1), b64encode(unquote(user[1]).encode()).decode()]
    plain = {spelling for value in values for spelling in (value, unquote(value), unquote_plus(value))}
    spellings = {spelling for value in plain for spelling in (value, quote(value, safe=""), value.replace("/", r"\/"))}
    return sorted((text for text in spellings if len(text) >= _SHORTEST_SECRET), key=lambda text: (-len(text), text))


def hide(text: str, secrets: Iterable[str] = ()) -> str:
    """The text with *** for each secret, and with every address in its public form."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return _URL.sub(lambda url: public_url(url[0]), text)


def with_public_urls(value: Any) -> Any:
    """A copy of plain JSON with every address in its public form."""
    if isinstance(value, Mapping):
        return {key: with_public_urls(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_public_urls(inner) for inner in value]
    return hide(value) if isinstance(value, str) else value
