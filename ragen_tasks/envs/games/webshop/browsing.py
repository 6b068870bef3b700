"""A shopper who does not know where the right product is, and so opens one result after another."""

from collections.abc import Iterator

from ragen_tasks.envs.games.environment import MOVE
from ragen_tasks.envs.games.webshop.goals import Goal
from ragen_tasks.envs.games.webshop.labels import shown
from ragen_tasks.envs.games.webshop.pages import BUY, PAGE_SIZE, PREVIOUS, option_labels
from ragen_tasks.envs.games.webshop.players import as_query, selections
from ragen_tasks.envs.games.webshop.reward import score
from ragen_tasks.envs.games.webshop.shop import Shop
from ragen_tasks.episode import Episode
from ragen_tasks.episode.memory import SUMMARY


def opened(shop: Shop, goal: Goal) -> list[int]:
    """The rows that it opens after a search for the instruction: those whose listed price may do, up to one that fits.

    Nothing, if no product on the first page of results fits.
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


def replies(episode: Episode, shop: Shop, goal: Goal) -> Iterator[str]:
    """One action a turn. What it must remember is the products that it has turned down.

    Under the stack it sums those up on each return to the results. Where turns drop out, each reply restates them.
    """
    write, products = episode.format.write, [shop.catalogue.product(row) for row in opened(shop, goal)]
    turned_down: list[str] = []

    def notes() -> str:
        return f"These do not fit: {', '.join(turned_down)}."

    def click(label: str) -> str:
        restates = turned_down and episode.settings.memory not in ("full", "stack")
        return (notes() if restates else "") + write(MOVE, f"click[{shown(label)}]")

    yield write(MOVE, f"search[{as_query(goal.instruction)}]")
    for product in products[:-1]:
        yield click(product.asin)
        turned_down.append(product.asin)
        yield click(PREVIOUS)
        if SUMMARY in episode.format.tools:
            yield write(SUMMARY, notes())
            if len(turned_down) > 1:  # a second summary replaces the earlier one, and the page that it holds
                yield write(SUMMARY, notes())
    for product in products[-1:]:
        for label in (product.asin, *selections(product, goal), BUY):
            yield click(label)
