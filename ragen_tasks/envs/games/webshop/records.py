"""WebShop's three data files, which are too large for memory, streamed into clean records."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import ConfigDict, Field, StringConstraints, field_validator, model_validator
from tqdm import tqdm

from ragen_tasks.data.json_stream import JsonStream
from ragen_tasks.data.text import open_text, plain_keys
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings

DEFAULT_PRICE = 100.0
MAX_ASIN_CHARS = 10

_AMOUNT = re.compile(r"\$\s*(\d[\d,.]*\d|\.?\d+)")
_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?:\.\d+)?|\.\d+")

_Asked = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]  # every text holds the empty one

logger = logging.getLogger(__name__)


class Product(NamedTuple):
    """A stored format: raise the store's version when a field, or how it is cleaned, changes."""

    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]  # as listed: one, or the ends of a range
    category: str  # a path
    query: str  # the search that the product was collected by
    options: dict[str, list[str]]
    attributes: list[str]
    instruction: str | None  # how its templated goals start
    instruction_attributes: list[str]


class _Record(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Listing(_Record):
    asin: str
    name: str
    full_description: str = ""
    small_description: list[str] = Field(default_factory=list)
    pricing: list[float] = Field([DEFAULT_PRICE])
    product_category: str = ""
    query: str = ""
    customization_options: dict[str, list[str]] = Field(default_factory=dict)

    @field_validator("small_description", mode="before")
    @classmethod
    def _allow_one_bullet(cls, bullets: Any) -> Any:
        return [bullets] if isinstance(bullets, str) else bullets

    @field_validator("pricing", mode="before")
    @classmethod
    def _read_prices(cls, pricing: Any) -> list[float]:
        text = str(pricing).strip()
        amounts = _AMOUNT.findall(text)[:2] or [text]
        if text and not all(map(_NUMBER.fullmatch, amounts)):
            raise ValueError(f'cannot read {pricing!r}. Write "$1,234.50", or "$10.00 - $12.00" for a range')
        return [float(amount.replace(",", "")) for amount in amounts] if text else [DEFAULT_PRICE]

    @field_validator("customization_options", mode="before")
    @classmethod
    def _read_options(cls, options: Any) -> dict[str, list[str]]:
        if not options:
            return {}
        if not isinstance(options, dict) or not all(isinstance(entries, list | None) for entries in options.values()):
            raise ValueError('write options as {"Size": [{"value": "Small"}, {"value": "Large"}]}')
        given = {name.strip().lower(): entries for name, entries in options.items() if entries is not None}
        return {name: [_option_value(entry, name) for entry in entries] for name, entries in given.items()}


def _option_value(entry: Any, name: str) -> str:
    value = (entry.get("value") or plain_keys(entry, name).get("value")) if isinstance(entry, dict) else entry
    if type(value) not in (str, int, float):
        raise ValueError(f'each entry of {name!r} must be like {{"value": "Small"}}, not {entry!r}')
    return str(value).strip().lower().replace("/", " | ")


class _Annotation(_Record):
    attributes: list[str]
    instruction: str | None = None
    instruction_attributes: list[_Asked] = Field(default_factory=list)

    @model_validator(mode="after")
    def _be_whole(self) -> "_Annotation":
        if bool(self.instruction) != bool(self.instruction_attributes):
            raise ValueError("give both `instruction` and the `instruction_attributes` that it asks for, or neither")
        return self


class HumanInstruction(_Record):
    instruction: str = Field(min_length=1)
    instruction_attributes: list[_Asked]
    instruction_options: list[str]


R = TypeVar("R", bound=_Record)


def _parse(model: type[R], row: Any, place: str, seen: set[str] | None = None) -> R:
    """The record in `row`. Other keys are ignored, and null or NaN means absent. `seen` collects the keys."""
    if not isinstance(row, dict):
        raise InputError(f"{place} holds a {type(row).__name__}. It must be an object with {list(model.model_fields)}.")
    row = plain_keys(row, place)
    if seen is not None:
        seen.update(row.keys() & model.model_fields)
    given = {key: value for key in model.model_fields if (value := row.get(key)) is not None and value == value}
    return model.parse(given, place)


def clean_asin(asin: str) -> str:
    return asin.strip().upper()


def read_products(listings: Path, annotations: Path) -> Iterator[Product]:
    """The products in file order, less those that WebShop skips."""
    notes = _read_annotations(annotations)
    asins: set[str] = set()
    keys: set[str] = set()
    skipped, first_skipped = 0, ""
    for place, row in read_list(listings):
        listing = _parse(_Listing, row, place, keys)
        asin = clean_asin(listing.asin)
        if asin in asins or asin in ("", "NAN") or len(asin) > MAX_ASIN_CHARS:
            skipped, first_skipped = skipped + 1, first_skipped or place
            continue
        asins.add(asin)
        attributes, instruction, asked = notes.get(asin, ((), None, ()))
        yield Product(
            asin=asin,
            title=listing.name,
            description=listing.full_description,
            bullets=listing.small_description,
            prices=listing.pricing,
            category=listing.product_category,
            query=listing.query.strip().lower(),
            options=listing.customization_options,
            attributes=list(attributes),
            instruction=instruction,
            instruction_attributes=list(asked),
        )
    if skipped:
        why = f'an ASIN that is repeated, empty, "nan" or over {MAX_ASIN_CHARS} characters'
        logger.warning("Skipped %d products with %s. The first is %s.", skipped, why, first_skipped)
    if not asins:
        raise InputError(f"{listings} holds no product with a usable ASIN. Add some, of {MAX_ASIN_CHARS} characters.")
    if missing := [key for key in _Listing.model_fields if key not in keys]:
        raise InputError(f'No product in {listings} has {missing}. Check the spelling; where there is none, give "".')
    if asins.isdisjoint(notes):
        raise InputError(f"{annotations} names no product of {listings}. Use two files that belong together.")


def _read_annotations(path: Path) -> dict[str, tuple[tuple[str, ...], str | None, tuple[str, ...]]]:
    notes = {}  # plain tuples, since a million of them are held at once
    for place, asin, row in read_object(path):
        note = _parse(_Annotation, row, place)
        notes[clean_asin(asin)] = (tuple(note.attributes), note.instruction or None, tuple(note.instruction_attributes))
    return notes


def read_human_instructions(path: Path) -> Iterator[tuple[str, HumanInstruction]]:
    """Each instruction that people wrote, with its product's ASIN."""
    for place, asin, rows in read_object(path):
        if not isinstance(rows, list):
            raise InputError(f"{place}: {asin} holds a {type(rows).__name__}. It must hold a list of instructions.")
        for row in rows:
            yield clean_asin(asin), _parse(HumanInstruction, row, place)


def read_list(path: Path) -> Iterator[tuple[str, Any]]:
    """Each member of a list, with its place for error messages."""
    with _opened(path, "[", "]") as stream:
        yield from tqdm(stream.items(), f"Reading {path.name}", unit=" entries", delay=2, leave=False)


def read_object(path: Path) -> Iterator[tuple[str, str, Any]]:
    """The place, key and value of each member of an object."""
    with _opened(path, "{", "}") as stream:
        for place, key in tqdm(stream.fields(), f"Reading {path.name}", unit=" entries", delay=2, leave=False):
            yield place, key, stream.value()


@contextmanager
def _opened(path: Path, opening: str, closing: str) -> Iterator[JsonStream]:
    with open_text(path) as file:
        stream = JsonStream(path, file)
        if (first := stream.peek()) != opening:
            found = {"": "is empty", "<": "is a web page"}.get(first, f"starts with {first!r}")
            raise InputError(f"{path} {found}. It must be JSON of the form {opening}...{closing}. Get it again.")
        yield stream
        if stream.peek():
            raise stream.malformed(f"there is more after the closing {closing}")
