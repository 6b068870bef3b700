import pickle

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from ragen_tasks.data.escaping import as_text
from ragen_tasks.envs.games.webshop.words import label_key, shown
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support.policies import reply_with
from support.shop import listing, write_shop

ODD_VALUES = ["a||b", "x|||", "<b>bold</b>", "</answer>", "<|im_end|>", "[INST] ]", "two\nlines", "no\xa0break"]
ODD_VALUES += ["Straße", "red/white", "&lt;", "half \ud83d", "", "Buy Now", "Description", "click[2]"]
GOAL = {
    "asin": "MUG",
    "instruction": "Find me a mug",
    "attributes": ["handmade"],
    "options": {"color": "blue", "size": "large"},
    "price_upper": 20,
}
JUNK = st.text(max_size=20) | st.text(max_size=20).map("click[{}]".format)
TO_MUG = ["search[mug]", "click[MUG]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    mug = listing(
        "MUG",
        "Clay Mug",
        {"Color": ["Red", "Blue"], "Size": ["Small", "Large"]},
        full_description="Fired twice.",
        small_description=["Holds tea.", "Keeps warm."],
    )
    plates = [listing(f"P{n:02}", f"Plate {'very ' * n}flat", pricing="$3.50 - $1,004") for n in range(55)]
    twins = listing("TWINS", "Candle", {"Height": ["2", "3"], "Count": ["2", "6"]})
    return write_shop(tmp_path_factory.mktemp("shop"), [mug, *plates, twins, listing("ODD", "Odd", {"X": ODD_VALUES})])


@pytest.fixture(scope="module")
def env(folder):
    return gymnasium.make("ragen/WebShop-v0", data_dir=folder)


def play(env, *actions, **goal):
    """The last step. All before it must be valid."""
    env.reset(options={"instance": GOAL | goal})
    steps = [env.step(action) for action in actions]
    assert all(info["valid"] for *_, info in steps[:-1])
    return steps[-1]


def test_the_pages_on_the_way_to_a_purchase(env):
    start, info = env.reset(options={"instance": GOAL})
    assert start == "Instruction: [SEP] Find me a mug [SEP] Search\nActions: search only"
    assert set(info["metrics"].values()) == {0}
    assert play(env, "search[mugs]")[0].split(" [SEP] ")[2:] == [
        "Back to Search",
        "Page 1 (Total results: 1)",
        "MUG",
        "Clay Mug",
        "$12.00\nActions: click[Back to Search], click[MUG]",
    ]
    page, reward, over, _, info = play(env, *TO_MUG, "click[red]", "click[large]", "click[blue]")
    assert page.replace(" [SEP] ", "; ").splitlines() == [
        "Instruction:; Find me a mug; Back to Search; < Prev; color; red; blue; size; small; large; Clay Mug; "
        "Price: $12.00; Rating: N.A.; Selected: color: blue, size: large; Description; Features; Reviews; Buy Now",
        "Actions: click[Back to Search], click[< Prev], click[red], click[blue], click[small], click[large], "
        "click[Description], click[Features], click[Reviews], click[Buy Now]",
    ]
    assert (reward, over, info["success"]) == (0, False, False)
    _, reward, over, _, info = env.step("click[buy now]")
    assert (reward, over, info["success"], set(info["metrics"].values())) == (1, True, True, {1})
    assert env.step("click[buy now]")[1:3] == (0, True)


def test_a_later_choice_replaces_an_earlier_one(env):
    _, reward, _, _, info = play(env, *TO_MUG, "click[blue]", "click[large]", "click[red]", "click[buy now]")
    assert (reward, info["success"], info["metrics"]["reward_options"]) == (3 / 4, False, 1 / 2)
    assert [(check.name, check.wanted) for check in info["checks"] if not check.met] == [("option color", "blue")]


@pytest.mark.parametrize(
    ("section", "text"),
    [("description", " [SEP] Fired twice."), ("features", " [SEP] Holds tea. [SEP] Keeps warm."), ("reviews", "")],
)
def test_choices_survive_a_sub_page(env, section, text):
    page = play(env, *TO_MUG, "click[red]", f"click[{section}]")[0]
    assert page.endswith(f"< Prev{text}\nActions: click[Back to Search], click[< Prev]")
    assert "Selected: color: red" in env.step("click[< prev]")[0]


@pytest.mark.parametrize("away", [["click[< prev]"], ["search[mug]"], ["click[back to search]", "search[mug]"]])
def test_choices_are_cleared_by_leaving_the_item(env, away):
    assert "Selected: nothing" in play(env, *TO_MUG, "click[red]", *away, "click[mug]")[0]


def test_fifty_results_come_in_pages_of_ten(env):
    pages = [play(env, "search[plate]", *["click[next >]"] * n)[0] for n in range(5)]
    for n, page in enumerate(pages):  # the shorter the title, the better the hit
        assert [asin for asin in page.split(" [SEP] ") if asin[1:].isdigit()] == [f"P{n}{at}" for at in range(10)]
        assert (f"Page {n + 1} (Total results: 50)" in page, "$3.50 to $1004.00" in page) == (True, True)
        assert ("click[< Prev]" in page, "click[Next >]" in page) == (n > 0, n < 4)
    assert [env.step(action)[0] for action in ("click[p41]", "click[< prev]", "click[<prev]")][1:] == pages[:2:-1]


@pytest.mark.parametrize("query", ["zeppelin", "the of", "?!", "<r>"])
def test_a_search_may_find_nothing(env, query):
    assert "Total results: 0" in play(env, f"search[{query}]")[0]


def test_verbs_and_labels_match_in_any_letter_case(env):
    assert play(env, "SEARCH[MUG]", " Click [ mug ] ", "click[BLUE]", "click[Size: Large]", "click[BUY  NOW]")[1] == 1


def test_an_accent_matches_in_either_unicode_form(tmp_path):
    write_shop(tmp_path, [listing("MUG", "Cafe\u0301s", {"Color": ["Cre\u0300me"]})])
    env = gymnasium.make("ragen/WebShop-v0", data_dir=tmp_path)
    assert play(env, "search[caf\xe9s]", "click[mug]", "click[cr\xe8me]")[4]["valid"]


@pytest.mark.parametrize(
    ("actions", "why"),
    [
        (["buy a mug"], "write a search, as in"),
        (["search[mug] now"], "write a search, as in"),
        (["search[ ]"], "nothing between the brackets"),
        (["click[MUG]"], "Search first"),
        ([f"search[{'mug ' * 100_000}]"], "at most 2000 characters"),
        (["search[mug]", "click[buy now]"], "the results page has no such label"),
        (["search[plate]", "click[P11]"], "the results page has no such label"),
        ([*TO_MUG, "click[color]"], "the item page has no such label"),
        ([*TO_MUG, "click[features]", "click[buy now]"], "the features page has no such label"),
        (["search[candle]", "click[twins]", "click[2]"], "click[height: 2] or click[count: 2]"),
    ],
    ids=range(10),
)
def test_an_invalid_action_changes_nothing_and_says_why(env, actions, why):
    before = play(env, *actions[:-1])[0] if actions[:-1] else env.reset(options={"instance": GOAL})[0]
    page, reward, over, _, info = env.step(actions[-1])
    assert (reward, over, info["valid"], page) == (0, False, False, f"{info['refusal']}\n{before}")
    assert why in info["refusal"]
    assert len(info["refusal"]) < 200


def test_a_value_that_two_options_share_is_selected_for_each(env):
    page = play(env, "search[candle]", "click[twins]", "click[height: 2]", "click[count: 2]")[0]
    assert "Selected: height: 2, count: 2" in page


def test_every_label_can_be_clicked_as_the_model_sees_it(folder):
    task = load_spec("ragen_webshop_mini", {"env": {"data_dir": folder}, "validation_size": 500}).open()
    goals = {goal["options"]["x"]: goal for goal in task.instances("validation") if goal["asin"] == "ODD"}
    for at, value in enumerate(ODD_VALUES):
        episode = task.start(goals[value.lower().replace("/", " | ")], rollout=0)
        episode.step(reply_with(["search[odd]", "click[odd]"]))
        offered = episode.messages()[-1]["content"].split("\nActions: click[")[1].split("], click[")[2:]
        episode.step(reply_with([f"click[{offered[at]}]", "click[Buy Now]"]))
        assert (episode.transcript.success, episode.transcript.turns[-1].invalid_actions) == (True, 0), value
    assert {bounds.ceiling for bounds in task.bounds(list(goals.values()))} == {1}


@given(st.lists(st.sampled_from([*"|<>[]/ \n&;", "think", "INST", "&lt;"]) | st.characters()).map("".join))
def test_a_label_is_recognised_after_it_is_shown(label):
    seen = as_text(shown(label))
    assert "||" not in seen
    assert label_key(seen.strip()) == label_key(label)


@settings(max_examples=25)
@given(st.data())
def test_whatever_is_offered_is_valid_and_nothing_else_crashes(env, data):
    page, _ = env.reset(options={"instance": GOAL})
    for _ in range(12):
        offered = page.rpartition("\nActions: ")[2].replace("], ", "]\n").split("\n")
        search = st.sampled_from(["search[mug]", "search[plate]", "search[candle]"])
        action = data.draw(st.sampled_from(offered) | search | JUNK)
        page, reward, over, _, info = env.step(action)
        assert info["valid"] or action not in offered or action == "search only"
        assert 0 <= reward <= over
        if over:
            break


def test_it_is_a_gymnasium_environment_whose_seed_picks_no_validation_product():
    env = gymnasium.make("ragen/WebShop-v0", catalogue="mini")
    check_env(env.unwrapped)
    allowed = {goal["instruction"] for goal in load_spec("ragen_webshop").open().instances("train")}
    drawn = [env.reset(seed=seed)[0].split(" [SEP] ")[1] for seed in range(50)]
    assert len(set(drawn)) > 20
    assert set(drawn) <= allowed


def test_a_pickle_goes_on_from_the_same_page_and_holds_no_catalogue(env):
    play(env, *TO_MUG, "click[blue]", "click[large]")
    saved = pickle.dumps(env.unwrapped)
    assert b"Plate" not in saved
    assert pickle.loads(saved).step("click[buy now]")[1] == 1


@pytest.mark.parametrize(
    ("instance", "message"),
    [(GOAL | {"asin": "GONE"}, "GONE is not in .*items_shuffle_1000.json"), ({"asin": "MUG"}, "price_upper")],
)
def test_a_goal_that_cannot_be_played_is_refused(env, instance, message):
    with pytest.raises(InputError, match=message):
        env.reset(options={"instance": instance})
