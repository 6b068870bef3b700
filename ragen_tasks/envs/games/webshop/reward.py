"""WebShop's reward for a purchase.

reward = type x (attributes met + options met + [price <= cap]) / (attributes asked + options asked + 1)
"""

from collections.abc import Collection
from typing import NamedTuple

from rapidfuzz import fuzz, utils

from ragen_tasks.envs.games.webshop.goals import NO_CAP, Goal
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.words import COLOURS, folded, label_key, likely_nouns
from ragen_tasks.episode.transcript import Check

_WITHOUT_LATIN_1 = dict.fromkeys(range(128, 256))
_PATH_MARK = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"


class PurchaseScore(NamedTuple):
    """The reward and its parts, named as in results. With no purchase, all are 0."""

    reward: float = 0.0
    reward_type: float = 0.0
    reward_attributes: float = 0.0  # the share met
    reward_options: float = 0.0  # the share met; 1 where the goal asks for none
    reward_price: float = 0.0
    purchased: float = 0.0


def score(goal: Goal, wanted: Product, bought: Product, chosen: Collection[str], price: float) -> PurchaseScore:
    """`wanted` is the goal's own product, and `chosen` the option values that were selected."""
    _, *checks = (check.met for check in explained(goal, wanted, bought, chosen, price))
    attributes, options = checks[: len(goal.attributes)], checks[len(goal.attributes) : -1]
    kind = type_score(wanted, bought)
    return PurchaseScore(
        reward=kind * (sum(checks) / len(checks)),
        reward_type=kind,
        reward_attributes=sum(attributes) / len(attributes),
        reward_options=sum(options) / len(options) if options else 1.0,
        reward_price=float(checks[-1]),
        purchased=1.0,
    )


def explained(
    goal: Goal, wanted: Product, bought: Product | None, chosen: Collection[str], price: float
) -> list[Check]:
    """The product's type, each attribute, each option and the price. With no purchase, none is met."""
    is_right_type = bought is not None and type_score(wanted, bought) == 1
    checks = [Check(name="product type", wanted=wanted.title, got=bought.title if bought else "", met=is_right_type)]
    for attribute in goal.attributes:
        checks.append(Check(name="attribute", wanted=attribute, met=bought is not None and _has(bought, attribute)))
    for name, value in asked_options(goal):
        meeting = [own for own in chosen if option_matches(own, name, value)]
        offered = bought.options.get(name, ()) if bought and name else ()
        got = ", ".join(meeting or [own for own in chosen if own in offered])
        checks.append(Check(name=f"option {name or ''}".strip(), wanted=value, got=got, met=bool(meeting)))
    cap = "any" if goal.price_upper >= NO_CAP else f"at most ${goal.price_upper:.2f}"
    is_cheap_enough = bought is not None and price <= goal.price_upper
    return [*checks, Check(name="price", wanted=cap, got=f"${price:.2f}" if bought else "", met=is_cheap_enough)]


def _has(product: Product, asked: str) -> bool:
    texts = map(folded, (product.title, " ".join(product.bullets), product.description))
    return any(similar(own, asked) for own in product.attributes) or any(folded(asked) in text for text in texts)


def asked_options(goal: Goal) -> list[tuple[str | None, str]]:
    """Each option's name, which a human goal lacks, and its value."""
    return list(goal.options.items()) if isinstance(goal.options, dict) else [(None, value) for value in goal.options]


def similar(one: str, other: str) -> bool:
    """Whether the token-set similarity, rounded, is above 85. Where one's words are among the other's, it is 100."""
    return round(fuzz.token_set_ratio(one, other, processor=_plain)) > 85


def _plain(text: str) -> str:
    return utils.default_process(folded(text).translate(_WITHOUT_LATIN_1))


def option_matches(chosen: str, name: str | None, asked: str) -> bool:
    """WebShop's rule, under which a value stands for the first colour in it. But the very value always matches."""
    if label_key(chosen) == label_key(asked):
        return True
    if name is None:
        return similar(_as_colour(chosen), _as_colour(asked))
    return similar(_as_colour(chosen), min({name, asked} & set(COLOURS), default=f"{name} {asked}"))


def _as_colour(value: str) -> str:
    return next((colour for colour in COLOURS if colour in value.lower()), value)


def type_score(wanted: Product, bought: Product) -> float:
    """Whether the purchase is the right kind of thing: 0, 0.1, 0.5 or 1."""
    if bought.asin == wanted.asin:
        return 1.0
    words = likely_nouns(wanted.title)
    overlap = len(set(words) & set(likely_nouns(bought.title))) / len(words) if words else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    related = wanted.query == bought.query or len(_path(wanted) & _path(bought)) >= 2
    return 1.0 if related or overlap > 0.2 else 0.5


def _path(product: Product) -> set[str]:
    return {part.strip() for part in product.category.split(_PATH_MARK)}
