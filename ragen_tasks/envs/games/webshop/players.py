"""Scripted shoppers. Each gives the page actions that it would take for a goal."""

from collections.abc import Sequence

from ragen_tasks.envs.games.webshop.env import MAX_QUERY_CHARS
from ragen_tasks.envs.games.webshop.goals import Goal
from ragen_tasks.envs.games.webshop.labels import label_key, shown
from ragen_tasks.envs.games.webshop.pages import BUY, NEXT, PAGE_SIZE, option_labels
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.reward import asked_options, option_matches
from ragen_tasks.envs.games.webshop.shop import Shop


def first_hit(shop: Shop, goal: Goal) -> list[str]:
    """Search for the whole instruction, and buy the first result with no options."""
    query = as_query(goal.instruction)
    found = [shop.catalogue.product(row).asin for row in shop.index.search(query)[:1]]
    return [f"search[{query}]", *_clicks(*found, BUY)]


def oracle(shop: Shop, goal: Goal) -> list[str]:
    """Know the product, find it by its title or else by the instruction, and select what the goal asks for."""
    row = shop.catalogue.row(goal.asin)
    if row is None:
        return first_hit(shop, goal)
    product = shop.catalogue.product(row)
    queries = (product.title, goal.instruction, f"{product.title} {product.description}")
    return _purchase(shop, goal, row, queries) or first_hit(shop, goal)


def reader(shop: Shop, goal: Goal) -> list[str]:
    """Search for the instruction, and buy the goal's product from the results. Nothing, if it is not among them."""
    row = shop.catalogue.row(goal.asin)
    return [] if row is None else _purchase(shop, goal, row, [goal.instruction])


def _purchase(shop: Shop, goal: Goal, row: int, queries: Sequence[str]) -> list[str]:
    """The shortest way to buy the product in `row` after one of the queries. Nothing, if none finds it."""
    product = shop.catalogue.product(row)
    routes = []
    for query in map(as_query, queries):
        if row in (hits := shop.index.search(query)):
            routes.append([f"search[{query}]", *_clicks(*[NEXT] * (hits.index(row) // PAGE_SIZE))])
            if len(routes[-1]) == 1:
                break
    if not routes:
        return []
    return [*min(routes, key=len), *_clicks(product.asin, *selections(product, goal), BUY)]


def selections(product: Product, goal: Goal) -> list[str]:
    """The labels of the product's options that meet the goal's."""
    labels, selected = option_labels(product), dict[str, str]()
    for name, value in asked_options(goal):
        free = [choice for choice in labels if choice.name not in selected and name in (None, choice.name)]
        exact = [choice for choice in free if label_key(choice.value) == label_key(value)]
        for choice in (exact or [choice for choice in free if option_matches(choice.value, name, value)])[:1]:
            selected[choice.name] = labels[choice]
    return list(selected.values())


def as_query(text: str) -> str:
    """`text` as a search action can hold it."""
    return shown(text)[:MAX_QUERY_CHARS].strip()


def _clicks(*labels: str) -> list[str]:
    return [f"click[{shown(label)}]" for label in labels]
