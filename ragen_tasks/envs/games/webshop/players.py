"""Scripted shoppers. Most give the page actions that they would take for a goal."""

from collections.abc import Iterator, Sequence
from typing import cast

from ragen_tasks.envs.games.environment import MOVE
from ragen_tasks.envs.games.gym import GymEnvironment
from ragen_tasks.envs.games.webshop.env import MAX_QUERY_CHARS
from ragen_tasks.envs.games.webshop.goals import Goal
from ragen_tasks.envs.games.webshop.pages import BUY, NEXT, PAGE_SIZE, PREVIOUS, View, option_labels
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.reward import asked_options, option_matches, score
from ragen_tasks.envs.games.webshop.shop import Shop
from ragen_tasks.envs.games.webshop.words import label_key, shown
from ragen_tasks.episode import Episode
from ragen_tasks.episode.editor import as_note
from ragen_tasks.episode.memory import BRANCH, RETURN, SUMMARY, has_open_branch

#: Under `fold` the browser first nests so many branches. Each return then also removes the page of the one before.
_NESTED = 7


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


def browsed(shop: Shop, goal: Goal) -> list[int]:
    """The rows that a shopper opens who searches for the instruction, and does not know where the right product is.

    They are those whose listed price may do, up to one that fits. Nothing, if none on the first page does.
    """
    products, rows = shop.catalogue, []
    goal_row = products.row(goal.asin)
    assert goal_row is not None
    for row in shop.index.search(as_query(goal.instruction))[:PAGE_SIZE]:
        product = products.product(row)
        if min(product.prices) > goal.price_upper:
            continue
        rows.append(row)
        labels = selections(product, goal)
        chosen = [choice.value for choice, label in option_labels(product).items() if label in labels]
        if score(goal, products.product(goal_row), product, chosen, float(shop.prices[row])).reward == 1:
            return rows
    return []


def browser_replies(episode: Episode, shop: Shop, goal: Goal) -> Iterator[str]:
    """That shopper's, with one action a turn. It knows only the open page, and what it has written that is in view.

    What it must remember is the products that it has turned down. Where turns drop out, each reply restates them.
    Otherwise it writes them down when it is asked to, or when room gets short.
    """
    write, tools, memory = episode.format.write, episode.format.tools, episode.memory
    products = {row: shop.catalogue.product(row) for row in browsed(shop, goal)}
    restates = episode.settings.memory != "full" and not (memory.pops_by_notes or memory.keeps_replies)
    while products:
        page = cast(GymEnvironment, episode.environment).env.view
        written = str([message for message in episode.messages() if message["role"] == "assistant"])
        *misfits, fit = products
        turned_down = [row for row in misfits if row == page.item or products[row].asin in written]
        notes = f"These do not fit: {', '.join(products[row].asin for row in turned_down) or 'none'}."
        in_branch = has_open_branch(episode.transcript)
        if episode.asked:
            yield as_note(episode.asked, notes)
        elif BRANCH in tools and page.item != fit and (not in_branch or len(episode.transcript.turns) < _NESTED):
            yield write(BRANCH, "Look at the results.")
        elif page.item is not None and (in_branch or SUMMARY in tools) and _should_make_room(episode, page.item != fit):
            yield write(RETURN if in_branch else SUMMARY, notes)
        elif page.hits is None:
            yield write(MOVE, f"search[{as_query(goal.instruction)}]")
        else:
            if page.item is None:
                label = next(product.asin for row, product in products.items() if row not in turned_down)
            else:
                label = _next_on_the_page(products[fit], goal, page) if page.item == fit else PREVIOUS
            yield (notes if restates and turned_down else "") + write(MOVE, *_clicks(label))


def _next_on_the_page(product: Product, goal: Goal, page: View) -> str:
    chosen = {label for choice, label in option_labels(product).items() if choice in page.chosen}
    return next((label for label in selections(product, goal) if label not in chosen), BUY)


def _should_make_room(episode: Episode, goes_back: bool) -> bool:
    """Whether the next pages might not fit, and a note would remove a page: the last move's, or another note's."""
    stack = episode.transcript.stack()
    would_help = stack[-1].calls or [turn.memory_action for turn in stack[-2:]] == [SUMMARY, SUMMARY]
    results = max((turn.observation for turn in episode.transcript.turns), key=len)
    return bool(would_help) and episode.memory.room.left(goes_back * results + 2 * stack[-1].observation) < 0
