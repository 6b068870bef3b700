"""Tasks of kind `webshop`."""

import itertools
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from pydantic import PositiveInt
from tqdm import tqdm

from ragen_tasks.baselines.budget import budget_in_words, counts_tokens, mean_costs, play_in_budget
from ragen_tasks.envs.games.gym import GameSpec, GymEnvironment
from ragen_tasks.envs.games.task import FIRST_TRAIN_SEED, GameTask
from ragen_tasks.envs.games.webshop.env import WebShopEnv, parse_goal
from ragen_tasks.envs.games.webshop.goals import RAGEN_NEEDS, Goal, GoalKind, GoalSet
from ragen_tasks.envs.games.webshop.pages import PAGE_SIZE
from ragen_tasks.envs.games.webshop.players import browsed, browser_replies, first_hit, oracle, reader
from ragen_tasks.envs.games.webshop.shop import Shop, open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate
from ragen_tasks.episode import Baseline, Bounds, Instance, Split, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, key
from ragen_tasks.settings.spec import counted

_RAGEN_SHOP = (1000, 6910)  # products and templated goals

logger = logging.getLogger(__name__)


class WebShopSpec(GameSpec):
    about = "The model searches and clicks through a shop. Success is a purchase that meets the whole instruction."
    loss_label = "Wrong purchase"
    bound_labels = ("buying the first hit", "a scripted shopper")

    env: ShopSettings
    instances: GoalSet = key("`ragen`, which needs 879 goals; or WebShop's `test` (500) or `dev` (the next 1,000)")
    validation_size: PositiveInt | None = key("At most so many of those goals", default=None)
    train_size: PositiveInt = key("At most so many training goals", Trait.UNRANKED, default=4096)
    train_goals: GoalKind | None = key("Their kind, if it is not `env.goals`", Trait.UNRANKED, default=None)
    browsing: bool = key("The first page of results is unranked, and every goal needs a second look", default=False)

    @classmethod
    def difficulty(cls, instance: Instance) -> tuple[int, str] | None:
        options = instance.get("options")
        return None if options is None else (len(options), counted(len(options), "option"))

    def needs_catalogue(self) -> bool:
        return self.env.catalogue != "mini"

    def open(self) -> "WebShopTask":
        return WebShopTask(self)


class WebShopTask(GameTask[WebShopSpec]):
    """An instance is a goal. No training goal shares its product with one of the task's validation goals."""

    def __init__(self, spec: WebShopSpec) -> None:
        super().__init__(spec)
        self._shop = open_shop(locate(spec.env), PAGE_SIZE if spec.browsing else 0)

    def make_env(self) -> WebShopEnv:
        return WebShopEnv(_shop=self._shop)

    def resources(self) -> dict[str, Any]:
        return {"catalogue": self._shop.identity()}

    def instances(self, split: Split) -> list[Instance]:
        spec, goals, numbers = self.spec, self._shop.goals, self._validation
        if split == "train":
            held_out = goals.rows(list(numbers.values()))
            if spec.train_goals:
                goals = open_shop(locate(spec.env.model_copy(update={"goals": spec.train_goals}))).goals
            numbers = dict(enumerate(itertools.islice(goals.apart_from(held_out), spec.train_size), FIRST_TRAIN_SEED))
            if not numbers:
                raise InputError(
                    f"{spec.task}: every product with a goal is in its {len(self._validation)} validation goals, "
                    "so none is left to train on. Lower validation_size, or use a larger catalogue."
                )
        return [{"id": str(seed), "seed": seed, **goals.goal(number).model_dump()} for seed, number in numbers.items()]

    @cached_property
    def _validation(self) -> dict[int, int]:
        spec, shop = self.spec, self._shop
        source = shop.sources.human or shop.sources.listings
        numbers = shop.goals.numbers(spec.instances)
        if not numbers or (spec.instances == "ragen" and len(shop.goals) < RAGEN_NEEDS):
            raise InputError(
                f"{spec.task}: {source} gives {len(shop.goals)} goals, too few for `instances: {spec.instances}`. "
                "Set `instances: test`, which plays up to 500 of them."
            )
        if spec.instances == "ragen" and (len(shop.catalogue), len(shop.goals)) != _RAGEN_SHOP:
            logger.warning("%s: %s does not give RAGEN's goals, so scores do not compare with it.", spec.task, source)
        if spec.browsing:
            goals = {seed: shop.goals.goal(number) for seed, number in numbers.items()}
            numbers = {seed: numbers[seed] for seed, goal in goals.items() if len(browsed(shop, goal)) > 1}
            if not numbers:
                raise InputError(f"{spec.task}: none of its {len(goals)} goals needs browsing. Remove `browsing`.")
        return dict(itertools.islice(numbers.items(), spec.validation_size))

    def plan(self, game: GymEnvironment, instance: Instance) -> list[str]:
        actions = reader(self._shop, parse_goal(instance))
        return actions[game.actions_played :] if len(actions) <= self.spec.action_budget else []

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        floors = [play["success_rate"] for play in self._play(first_hit, instances)]
        if not self.spec.browsing:
            ceilings = [play["success_rate"] for play in self._play(oracle, instances)]
        elif counts_tokens(self) and self.spec.format != "raw":  # in which the browser can take no notes
            ceilings = [float(self._browse(instance).success) for instance in instances]
        else:
            return list(map(Bounds, floors))
        return list(map(Bounds, floors, ceilings))

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        players = {
            "first hit": (first_hit, "exact: searches for the instruction, and buys the first result with no options"),
            "oracle": (oracle, "exact: knows the product and its options, and buys them by page actions"),
        }
        baselines = []
        for name, (player, method) in players.items():
            plays = self._play(player, instances)
            baselines.append(Baseline(name, {key: fmean(play[key] for play in plays) for key in plays[0]}, method))
        if self.spec.browsing:
            method = f"sees only its context, and opens the results in order until one fits, {budget_in_words(self)}"
            baselines.append(Baseline("browser", mean_costs(list(map(self._browse, instances))), method))
        return baselines

    def _browse(self, instance: Instance) -> Transcript:
        episode = self.episode(instance)
        return play_in_budget(self, episode, browser_replies(episode, self._shop, parse_goal(instance)))

    def _play(self, player: Callable[[Shop, Goal], list[str]], instances: Sequence[Instance]) -> list[dict[str, float]]:
        """The scores of a scripted player who is held to the task's action limit."""
        env, plays = self.make_env(), []
        for instance in tqdm(instances, f"{self.spec.task}: baselines", delay=5, leave=False):
            _, info = env.reset(options={"instance": instance})
            for action in player(self._shop, parse_goal(instance))[: self.spec.action_budget]:
                *_, info = env.step(action)
            plays.append({"success_rate": float(info["success"]), **info["metrics"]})
        return plays
