"""The real catalogue of 1,000, against what was recorded from RAGEN's WebShop."""

import itertools
import json
from functools import cache
from statistics import fmean

import pytest

from ragen_tasks.envs.games.webshop.goals import Goal
from ragen_tasks.envs.games.webshop.reward import option_matches, score, similar, type_score
from ragen_tasks.envs.games.webshop.shop import open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate
from ragen_tasks.spec import load_spec
from support import reference_path, reference_rows
from support.evaluation import over_http
from support.shop import shopper


@pytest.fixture(scope="module")
def folder():
    return reference_path("webshop")


@pytest.fixture(scope="module")
def shop(folder):
    return open_shop(locate(ShopSettings(data_dir=folder)))


@pytest.fixture(scope="module")
def products(shop):
    return {product.asin: product for product in map(shop.catalogue.product, range(len(shop.catalogue)))}


def open_task(name, folder):
    return load_spec(name, {"env": {"data_dir": folder}}).open()


@pytest.mark.parametrize("name", ["ragen_webshop", "ragen_webshop_paper"])
def test_the_goals_are_ragens_with_its_seeded_prices(name, folder, shop, caplog):
    keys = ("seed", "asin", "instruction", "attributes", "options", "price_upper")
    rows, instances = reference_rows("webshop/val_goals.jsonl"), open_task(name, folder).instances("validation")
    assert [[goal[key] for key in keys] for goal in instances] == [[row[key] for key in keys] for row in rows]
    prices = [shop.prices[shop.catalogue.row(row["asin"])] for row in rows]
    assert prices == pytest.approx([row["target_price"] for row in rows], abs=1e-4)
    assert "RAGEN's goals" not in caplog.text


def test_training_has_every_goal_of_the_other_products(folder):
    task = open_task("ragen_webshop", folder)
    train, validation = ([goal["asin"] for goal in task.instances(split)] for split in ("train", "validation"))
    assert set(train).isdisjoint(validation)
    assert (len(train), len(set(train)), len(set(validation))) == (1237, 415 - 102, 102)


@pytest.mark.parametrize(("name", "goals"), [("ragen_webshop_test", 500), ("ragen_webshop_human", 13)])
def test_the_other_sets_can_be_solved(name, goals, folder):
    task = open_task(name, folder)
    assert [bounds.ceiling for bounds in task.bounds(task.instances("validation"))] == [1] * goals


def test_search_finds_what_lucene_does(shop):
    first = members = orders = 0
    errors = []
    for case in reference_rows("webshop/search_cases.jsonl"):
        hits, scores = shop.index.search(case["query"]), shop.index.scores(case["query"])
        ours, theirs = [shop.catalogue.product(row).asin for row in hits[:10]], [asin for asin, _ in case["top10"]]
        assert len(hits) == case["total"]
        first += ours[0] == theirs[0]
        members += len(set(ours) & set(theirs))
        orders += ours == theirs
        errors += [abs(scores[shop.catalogue.row(asin)] / value - 1) for asin, value in case["top10"]]
    assert (first, members, orders) == (100, 999, 94)
    assert fmean(errors) < 0.001


def test_rewards_equal_the_recorded_ones_but_for_the_known_causes(products):
    causes = []
    for case in reference_rows("webshop/reward_cases.jsonl"):
        goal, parts = Goal(instruction="", **case["goal"]), case["parts"]
        ours = score(goal, products[goal.asin], products[case["bought"]], case["chosen"].values(), case["price"])
        assert (ours.reward_attributes, ours.reward_price) == pytest.approx((parts["r_att"], int(parts["r_price"])))
        assert ours.reward == 1 or case["reward"] < 1
        if ours.reward == pytest.approx(case["reward"], abs=1e-6):
            causes.append("none")
        elif ours.reward_type != parts["r_type"]:
            causes.append("nouns")
        else:
            assert ours.reward_options > parts["r_option"]
            causes.append("exact option" if set(case["chosen"].items()) & set(goal.options.items()) else "colours")
    assert [causes.count(cause) for cause in ("none", "nouns", "exact option", "colours")] == [392, 5, 3, 0]


def test_every_purchase_that_the_reference_scores_1_scores_1(folder, products):
    """Over all goals, products and options. The reference's rule is written out here, with its nouns and colours."""
    nouns = {row["asin"]: row["nouns"] for row in reference_rows("webshop/title_nouns.jsonl")}
    colours = json.loads((folder / "colour_words.json").read_text())
    texts = {p.asin: "\n".join([p.title, " ".join(p.bullets), p.description]).lower() for p in products.values()}
    all_attributes = {attribute for product in products.values() for attribute in product.attributes}

    @cache
    def having(attribute):
        alike = {other for other in all_attributes if similar(other, attribute)}
        return {asin for asin, product in products.items() if attribute in texts[asin] or alike & {*product.attributes}}

    @cache
    def colour(value):
        return next((word for word in colours if word in value), value)

    def their_match(chosen, name, asked):
        if name is None:
            return similar(colour(chosen), colour(asked))
        return similar(colour(chosen), next((word for word in colours if word in (name, asked)), f"{name} {asked}"))

    def their_type_is_1(wanted, bought):
        words = nouns[wanted.asin]
        overlap = len({*words} & {*nouns[bought.asin]}) / len(words) if words else 0.2
        paths = [{part.strip() for part in product.category.split("\u203a")} for product in (wanted, bought)]
        return overlap > 0.2 or (overlap >= 0.1 and (wanted.query == bought.query or len(paths[0] & paths[1]) >= 2))

    rows = reference_rows("webshop/val_goals.jsonl")  # the rule as written here fails the goals that the reference does
    met = [all(any(their_match(v, *ask) for v in r["options"].values()) for ask in r["options"].items()) for r in rows]
    assert met == [row["target_reward"] == 1 for row in rows]

    # For each option that a goal can ask for, the values that it can have.
    wishes = [
        (p, p.instruction_attributes, [[(name, value) for value in values] for name, values in p.options.items()])
        for p in products.values()
        if p.instruction
    ]
    for goal in open_task("ragen_webshop_human", folder).instances("validation"):
        wishes.append((products[goal["asin"]], goal["attributes"], [[(None, value)] for value in goal["options"]]))

    others = 0
    for wanted, attributes, options in wishes:
        for bought in map(products.get, set.intersection(*map(having, attributes))):
            if not their_type_is_1(wanted, bought):
                continue
            values = list(itertools.chain(*bought.options.values()))
            matches = [[(v, *ask) for ask in asks for v in values if their_match(v, *ask)] for asks in options]
            if all(matches):
                others += bought != wanted
                assert type_score(wanted, bought) == 1, (wanted.asin, bought.asin)
                assert [match for match in itertools.chain(*matches) if not option_matches(*match)] == []
    assert others > 100


def test_an_oracle_scores_1_on_all_goals_through_lm_eval(folder, products):
    titles = {asin: product.title.replace("||", " ") for asin, product in products.items()}
    policy = shopper(reference_rows("webshop/val_goals.jsonl"), titles, actions_a_turn=10)
    settings = {"rollouts": 1, "env": {"data_dir": str(folder)}}
    scores, transcripts, _ = over_http(policy, task="ragen_webshop", ragen=settings, limit=None)
    assert len(transcripts) == 256
    assert [scores[name] for name in ("success_rate", "reward", "success_ceiling")] == [1, 1, 1]
    assert (scores["success_floor"], scores["invalid_action_rate"]) == (4 / 256, 0)
