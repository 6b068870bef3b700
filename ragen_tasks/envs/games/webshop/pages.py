"""The shop's pages, in WebShop's words, and where each click leads."""

from collections import Counter
from typing import NamedTuple

from ragen_tasks.envs.games.webshop.catalogue import Catalogue
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.words import label_key, shown

PAGE_SIZE = 10

BACK, PREVIOUS, NEXT, BUY = "Back to Search", "< Prev", "Next >", "Buy Now"
SECTIONS = ("Description", "Features", "Reviews")

_ITEM_BUTTONS = frozenset(map(label_key, (BACK, PREVIOUS, *SECTIONS, BUY)))


class View(NamedTuple):
    """Where a shopper is. With nothing set, that is the search page."""

    hits: tuple[int, ...] | None = None  # the rows that the last search found
    page: int = 1
    item: int | None = None  # the row of the open product
    chosen: tuple[tuple[str, str], ...] = ()  # option names and values
    section: str | None = None
    bought: bool = False


class OptionChoice(NamedTuple):
    """A click that selects an option's value."""

    name: str
    value: str


class Page(NamedTuple):
    name: str
    parts: list[str]
    links: dict[str, View | OptionChoice]  # by label

    def follow(self, view: View, label: str) -> View | None:
        """Where a click leads from `view`, if this page has the label. "name: value" always selects an option."""
        key = label_key(label)
        target = self.links.get(label) or next((to for text, to in self.links.items() if label_key(text) == key), None)
        if target is None:
            choices = (to for to in self.links.values() if isinstance(to, OptionChoice))
            target = next((choice for choice in choices if label_key(_in_full(choice)) == key), None)
        if isinstance(target, OptionChoice):
            return view._replace(chosen=tuple({**dict(view.chosen), target.name: target.value}.items()))
        return target


def draw(view: View, catalogue: Catalogue) -> Page:
    if view.hits is None:
        return Page("search page", ["Search"], {})
    if view.item is None:
        return _results(view, view.hits, catalogue)
    product = catalogue.product(view.item)
    if view.bought:
        return Page("receipt", ["Thank you for shopping with us!", product.asin, product.title, _selected(view)], {})
    if view.section is not None:
        text = {"Description": [product.description], "Features": product.bullets}.get(view.section, [])
        links: dict[str, View | OptionChoice] = {BACK: View(), PREVIOUS: view._replace(section=None)}
        return Page(f"{view.section.lower()} page", [*links, *filter(None, text)], links)
    return _item(view, product)


def _results(view: View, hits: tuple[int, ...], catalogue: Catalogue) -> Page:
    links: dict[str, View | OptionChoice] = {BACK: View()}
    if view.page > 1:
        links[PREVIOUS] = View(hits, view.page - 1)
    if view.page * PAGE_SIZE < len(hits):
        links[NEXT] = View(hits, view.page + 1)
    parts = [BACK, f"Page {view.page} (Total results: {len(hits)})", *list(links)[1:]]
    for row in hits[(view.page - 1) * PAGE_SIZE : view.page * PAGE_SIZE]:
        product = catalogue.product(row)
        links[shown(product.asin)] = View(hits, view.page, row)
        parts += [product.asin, product.title, _price(product)]
    return Page("results page", parts, links)


def _item(view: View, product: Product) -> Page:
    links: dict[str, View | OptionChoice] = {BACK: View(), PREVIOUS: View(view.hits, view.page)}
    parts = list(links)
    labels = option_labels(product)
    for name in product.options:
        parts += [name, *(label for choice, label in labels.items() if choice.name == name)]
    links |= {label: choice for choice, label in labels.items()}
    links |= {section: view._replace(section=section) for section in SECTIONS}
    links[BUY] = view._replace(bought=True)
    parts += [product.title, f"Price: {_price(product)}", "Rating: N.A."]
    return Page("item page", [*parts, *([_selected(view)] if labels else []), *SECTIONS, BUY], links)


def option_labels(product: Product) -> dict[OptionChoice, str]:
    """The label of a value is the value, unless it is empty or a button or another option has it too."""
    keys = {OptionChoice(name, value): label_key(value) for name, values in product.options.items() for value in values}
    owners = Counter(key for _, key in {(choice.name, key) for choice, key in keys.items()})
    return {
        choice: shown(choice.value if key and owners[key] == 1 and key not in _ITEM_BUTTONS else _in_full(choice))
        for choice, key in keys.items()
    }


def _in_full(choice: OptionChoice) -> str:
    return f"{choice.name}: {choice.value}".strip()


def _selected(view: View) -> str:
    return "Selected: " + (", ".join(f"{name}: {value}" for name, value in view.chosen) or "nothing")


def _price(product: Product) -> str:
    return " to ".join(f"${price:.2f}" for price in product.prices)
