import json
import re

import pytest

from ragen_tasks.conformance import check_task
from ragen_tasks.envs.games.webshop.sources import MINI
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec, shipped_tasks
from support import reference_path
from support.evaluation import Recorder, evaluate_all, over_http
from support.policies import reply_with
from support.shop import listing, shopper, write_shop

TITLES = {row["asin"]: row["name"] for row in json.loads((MINI / "items_shuffle.json").read_text(encoding="utf-8"))}
PARTS = ("reward", "reward_type", "reward_attributes", "reward_options", "reward_price", "purchased")


def own_task(folder, **settings):
    return load_spec("ragen_webshop_test", {"env": {"data_dir": folder}}, settings).open()


@pytest.mark.parametrize("name", [name for name in shipped_tasks() if "webshop" in name])
def test_every_variant_can_be_solved_and_trains_on_other_products(name):
    assert [finding for finding in check_task(load_spec(name)) if finding.fault] == []
    task = load_spec(name).open()
    validation, train = task.instances("validation"), task.instances("train")
    assert {goal["asin"] for goal in train}.isdisjoint(goal["asin"] for goal in validation)
    floors, ceilings = zip(*task.bounds([*validation[:32], *train[:32]]), strict=True)
    assert (set(floors), set(ceilings)) == ({0, 1}, {1})


def test_the_made_up_shop_is_the_same_on_every_machine():
    """A change here changes scores: raise the versions of the tasks and of the store."""
    task = load_spec("ragen_webshop_mini").open()
    assert task.resources()["catalogue"]["sha256"].startswith("cea5508a17017709")
    assert task.instances("validation")[0] == {
        "id": "0",
        "seed": 0,
        "asin": "MABF7TN13R",
        "instruction": "Find me wide fit, non slip, arch support sneakers "
        "with color: black | white, and size: 7, and price lower than 90.00 dollars",
        "attributes": ["wide fit", "non slip", "arch support"],
        "options": {"color": "black | white", "size": "7"},
        "price_upper": 90.0,
    }
    first_hit, oracle = task.baselines(task.instances("validation"))
    assert (first_hit.scores["success_rate"], round(first_hit.scores["reward"], 3)) == (4 / 64, 0.646)
    assert oracle.scores == dict.fromkeys(("success_rate", *PARTS), 1)


def test_goals_and_their_caps(tmp_path):
    mug = listing("MUG", "Mug", {"Size": ["S", "L"], "Color": ["Red"]}, pricing="$970")
    plates = [listing(f"P{n}", "Plate", pricing="$20") for n in range(40)]
    task = own_task(write_shop(tmp_path, [mug, listing("VASE", "Vase", pricing="$980"), *plates]))
    goals = task.instances("validation")
    assert {goal["price_upper"] for goal in goals if goal["asin"][0] == "P"} == {40, 50, 60}
    assert sorted((goal["instruction"], goal["price_upper"]) for goal in goals if goal["asin"][0] != "P") == [
        ("Find me a gift", 1_000_000),
        ("Find me a gift with color: red, and size: l, and price lower than 990.00 dollars", 990),
        ("Find me a gift with color: red, and size: s, and price lower than 990.00 dollars", 990),
    ]


def test_human_goals_skip_other_catalogues_and_wishes_without_attributes(tmp_path):
    wish = {"instruction": "a red mug.", "instruction_attributes": ["handmade"], "instruction_options": ["red"]}
    wishes = {"GONE": [wish], "MUG": [wish, wish | {"instruction_attributes": []}]}
    write_shop(tmp_path, [listing("MUG", "Mug", {"Color": ["Blue", "Dark-Red", "Red"]}, pricing="$975")])
    identities = []
    for text in ("a red cup.", "a red mug."):
        (tmp_path / "items_human_ins.json").write_text(json.dumps(wishes).replace("a red mug.", text))
        task = own_task(tmp_path, env={"goals": "human"})
        identities.append(task.resources())
    [goal] = task.instances("validation")
    assert (goal["instruction"], goal["options"]) == ("a red mug, and price lower than 990.00 dollars", ["red"])
    assert task.bounds([goal]) == [(0, 1)]
    assert identities[0] != identities[1]


def test_a_small_catalogue_says_how_to_split_it(tmp_path):
    write_shop(tmp_path, [listing(asin, "Mug") for asin in "ABC"])
    with pytest.raises(InputError, match="gives 3 goals, too few for `instances: ragen`"):
        own_task(tmp_path, instances="ragen").instances("validation")
    with pytest.raises(InputError, match="Lower validation_size"):
        own_task(tmp_path).instances("train")
    assert [len(own_task(tmp_path, validation_size=1, train_size=n).instances("train")) for n in (1, 9)] == [1, 2]


def test_ragens_task_on_another_catalogue_warns(caplog):
    load_spec("ragen_webshop").open().instances("validation")
    assert "does not give RAGEN's goals" in caplog.text


def test_the_oracle_turns_pages_and_is_held_to_the_action_limit(tmp_path):
    write_shop(
        tmp_path, [listing(f"A{n:02}", "Mug", query="mugs", pricing="$5" if n == 24 else "$99") for n in range(25)]
    )
    for actions, ceiling in ((5, 1), (4, 0)):  # search, next, next, open, buy
        task = own_task(tmp_path, max_actions=actions)
        assert task.bounds([goal for goal in task.instances("validation") if goal["asin"] == "A24"]) == [(0, ceiling)]


def test_a_refusal_is_shown_although_later_actions_ran():
    task = load_spec("ragen_webshop_mini").open()
    episode = task.start(task.instances("validation")[0], rollout=0)
    episode.step(reply_with(["click[buy now]", "search[tea]"]))
    [turn] = episode.transcript.turns
    assert (turn.actions, turn.invalid_actions) == (["search[tea]"], 1)
    assert 'Invalid action "click[buy now]"' in turn.observation


def test_lm_eval_averages_the_parts_with_no_purchase_as_zero():
    task = load_spec("ragen_webshop_paper").open()
    goals = task.instances("validation")
    buy = shopper(goals, TITLES, actions_a_turn=1)

    def policy(body):
        return (
            "<answer>search[tea]</answer>" if goals[0]["instruction"] in body["messages"][0]["content"] else buy(body)
        )

    scores, _, _ = over_http(policy, task="ragen_webshop_paper", ragen={"rollouts": 2}, limit=4)
    assert [scores[name] for name in ("success_rate", *PARTS)] == [3 / 4] * 7
    assert scores["record"]["resources"] == task.resources()


def browsing_shopper(goals, titles):
    """Reads three pages each of two vain searches before it buys. Where it may, it sums each search up."""
    buy = shopper(goals, titles, actions_a_turn=10)

    def reply(body):
        prompt, page = body["messages"][0]["content"], body["messages"][-1]["content"]
        browsing = []
        for query in ("black", "white"):
            actions = [f"search[{query}]", "click[Next >]", "click[Next >]", "click[Back to Search]"]
            browsing += [reply_with([action]) for action in actions]
            if "<summary>" in prompt:
                browsing.append(f"<summary>Nothing under {query} fits.</summary>")
        turn = int(re.search(r"Turn (\d+) of", page)[1])
        return browsing[turn - 1] if turn <= len(browsing) else buy(body)

    return reply


def test_in_the_real_shop_a_shopper_that_sums_up_wins_where_the_full_history_overflows():
    folder = reference_path("webshop/items_shuffle_1000.json").parent
    titles = {row["asin"]: row["name"] for row in json.loads((folder / "items_shuffle_1000.json").read_bytes())}
    settings = {"env": {"data_dir": str(folder)}, "rollouts": 1, "max_turns": 16, "max_context_tokens": 2000}
    policy = browsing_shopper(load_spec("ragen_webshop", settings).open().instances("validation"), titles)

    def scores(**changes):
        return over_http(policy, task="ragen_webshop", ragen=settings | changes, limit=8)[0]

    stack, full, roomy = scores(memory="stack"), scores(memory="full"), scores(max_context_tokens=15000)
    assert (stack["success_rate"], stack["overflow_rate"], stack["pops"]) == (1, 0, 2)
    assert (full["success_rate"], full["overflow_rate"], roomy["success_rate"]) == (0, 1, 1)


@pytest.mark.parametrize(("group", "suffix"), [("ragen", ""), ("ragen_paper", "_paper"), ("ragen_quick", "")])
def test_the_groups_play_all_four_tasks(group, suffix):
    results = evaluate_all(Recorder("<answer>Up</answer>"), [group], {"rollouts": 1}, limit=1)
    games = ("bandit", "sokoban", "frozenlake", "webshop")
    assert set(results["results"]) == {group, *(f"ragen_{game}{suffix}" for game in games)}
