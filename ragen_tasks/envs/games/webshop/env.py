"""WebShop as a Gymnasium environment."""

import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from ragen_tasks.envs.games.webshop.goals import Goal
from ragen_tasks.envs.games.webshop.pages import OptionChoice, View, draw
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.reward import PurchaseScore, explained, score
from ragen_tasks.envs.games.webshop.shop import Shop, open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate
from ragen_tasks.envs.games.webshop.words import label_key, shown
from ragen_tasks.errors import InputError

MAX_QUERY_CHARS = 2000

_ACTION = re.compile(r"(search|click)\s*\[(.*)\]", re.IGNORECASE | re.DOTALL)


class _AnyText(gymnasium.Space[str]):
    """Gymnasium's `Text` needs every character listed, and product pages may hold any."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return f"search[{''.join(self.np_random.choice(list(string.ascii_lowercase), 3))}]"

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AnyText)


class _RefusalError(Exception):
    """Why an action does nothing."""


class WebShopEnv(gymnasium.Env[str, str]):
    """Find and buy the product that an instruction asks for.

    Actions: `search[words]` on any page, and `click[label]` for a label of the page, in any letter case. Any other
    action changes nothing: `info["valid"]` is False, and `info["refusal"]` and the observation say why.

    Observation: the instruction and the page, joined by " [SEP] ", then a line of the actions on offer.

    Rewards: from 0 to 1 for the purchase, and nothing before. `info["metrics"]` has the reward and its parts,
    and `info["checks"]` says which of the goal's demands were met.

    Ending: at `click[Buy Now]`. A reward of exactly 1 sets `info["success"]`.

    Reset: `options={"instance": {"asin", "instruction", "attributes", "options", "price_upper"}}` plays that goal.
    Otherwise the seed picks one that shares no product with RAGEN's validation goals.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012 (Gymnasium declares it so)

    def __init__(
        self,
        data_dir: str | Path | None = None,
        catalogue: str = "auto",
        goals: str = "templated",
        render_mode: str | None = None,
        *,
        _shop: Shop | None = None,
    ) -> None:
        settings = {"data_dir": data_dir, "catalogue": catalogue, "goals": goals}
        self._shop = _shop or open_shop(locate(ShopSettings.parse(settings, "WebShop")))
        self.render_mode = render_mode
        self.action_space, self.observation_space = _AnyText(), _AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        instance = (options or {}).get("instance")
        self._goal = self._draw_goal() if instance is None else parse_goal(instance)
        row = self._shop.catalogue.row(self._goal.asin)
        if row is None:
            raise InputError(
                f"The goal's product {self._goal.asin} is not in {self._shop.sources.listings}. "
                "Point data_dir at the catalogue that the goal comes from."
            )
        self._wanted: Product = self._shop.catalogue.product(row)
        self._score, self._checks = PurchaseScore(), explained(self._goal, self._wanted, None, [], 0)
        self._show(View())
        return self.render(), self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        before = self.view
        try:
            view = self._after(str(action).strip())
        except _RefusalError as error:
            refusal = f"Invalid action {shown(_brief(str(action)))}: {error}"
            info = self._info(valid=False, effective=False, refusal=refusal)
            return f"{refusal}\n{self.render()}", 0.0, before.bought, False, info
        self._show(view)
        if view.bought and view.item is not None:
            bought, price = self._shop.catalogue.product(view.item), float(self._shop.prices[view.item])
            purchase = (self._goal, self._wanted, bought, [value for _, value in view.chosen], price)
            self._score, self._checks = score(*purchase), explained(*purchase)
        return self.render(), self._score.reward, view.bought, False, self._info(valid=True, effective=view != before)

    def render(self) -> Any:
        text = shown(" [SEP] ".join(["Instruction:", self._goal.instruction, *self._page.parts]))
        actions = ", ".join(f"click[{label}]" for label in self._page.links) or "search only"
        return text if self.view.bought else f"{text}\nActions: {actions}"

    def _draw_goal(self) -> Goal:
        numbers = self._shop.practice_goals
        if not numbers:
            raise InputError('Every product is in a validation goal. Add products, or give options={"instance": ...}.')
        return self._shop.goals.goal(numbers[self.np_random.integers(len(numbers))])

    def _show(self, view: View) -> None:
        self.view, self._page = view, draw(view, self._shop.catalogue)

    def _info(self, **more: Any) -> dict[str, Any]:
        return {"success": self._score.reward == 1, "metrics": self._score._asdict(), "checks": self._checks, **more}

    def _after(self, action: str) -> View:
        if self.view.bought:
            raise _RefusalError("the purchase is made.")
        parsed = _ACTION.fullmatch(action)
        if parsed is None:
            raise _RefusalError("write a search, as in search[blue cotton shirt], or one of the page's clicks.")
        verb, argument = parsed[1].casefold(), parsed[2].strip()
        if not argument:
            raise _RefusalError("there is nothing between the brackets.")
        if verb == "search":
            if len(argument) > MAX_QUERY_CHARS:
                raise _RefusalError(f"a search has at most {MAX_QUERY_CHARS} characters.")
            return View(hits=self._shop.index.search(argument))
        view = self._page.follow(self.view, argument)
        if view is None:
            raise _RefusalError(self._why_not(argument))
        return view

    def _why_not(self, label: str) -> str:
        key, links = label_key(label), self._page.links
        if meant := [text for text, to in links.items() if isinstance(to, OptionChoice) and label_key(to.value) == key]:
            return f"say which option is meant, with {' or '.join(f'click[{text}]' for text in meant)}."
        return f"the {self._page.name} has no such label." if links else "there is nothing to click yet. Search first."


def parse_goal(instance: Mapping[str, Any]) -> Goal:
    return Goal.parse({key: instance[key] for key in Goal.model_fields if key in instance}, "A WebShop instance")


def _brief(action: str) -> str:
    return f'"{action[:80]}..."' if len(action) > 80 else f'"{action}"'
