import pytest

from ragen_tasks.envs.games.webshop.goals import Goal
from ragen_tasks.envs.games.webshop.records import Product
from ragen_tasks.envs.games.webshop.reward import option_matches, score, similar, type_score

NOUNS = "ant bee cat dog eel fox gnu hen ibis jay kite lark".split()  # noqa: SIM905


def product(asin="A", title="Clay Mug", **fields):
    blank = Product(asin, title, "", [], [9.0], "", asin, {}, [], None, [])
    return blank._replace(**fields)


def goal(options, attributes=("handmade", "glazed", "oven safe")):
    return Goal(asin="A", instruction="", attributes=list(attributes), options=options, price_upper=10)


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("essential oil", "Essential Oils", True),
        ("powder snow", "cool powder-snow", True),
        ("caf\xe9s", "cafs", True),
        ("abcdefg", "abcdefx", True),  # 85.7
        ("abcdefghijklmnopqrst", "abcdefghijklmnopqxyz", False),  # 85
        ("", "", False),
    ],
)
def test_similarity(one, other, alike):
    assert similar(one, other) is alike


@pytest.mark.parametrize(
    ("chosen", "name", "asked", "matches"),
    [
        ("rectangular", "shape", "rectangular", True),  # WebShop takes it for "tan"
        ("green2", "color", "green2", True),
        ("***", "rating", "***", True),
        ("green1", "color", "green2", False),
        ("rectangular", "shape", "round", False),
        ("a1-blue", "color", "b7-blue", True),
        ("white | black", "color", "black", True),
        ("white | black", "color", "white", False),
        ("large", "size", "x-large", True),
        ("x-large", "size", "large", False),
        ("green1", None, "Green2", True),  # a human goal's value is taken for its colour too
        ("blue", None, "grey", False),
    ],
)
def test_options(chosen, name, asked, matches):
    assert option_matches(chosen, name, asked) is matches


@pytest.mark.parametrize(
    ("nouns", "shared", "fields", "expected"),
    [
        (10, 0, {"query": "A"}, 0),
        (11, 1, {"query": "A"}, 0.1),
        (10, 1, {"query": "A"}, 1),
        (10, 1, {"category": "c \u203a x \u203a a"}, 1),
        (10, 1, {"category": "a \u203a a \u203a x"}, 0.5),
        (10, 2, {}, 0.5),
        (9, 2, {}, 1),
        (0, 0, {}, 0.5),
    ],
)
def test_type(nouns, shared, fields, expected):
    wanted = product("A", f"The 2 {', '.join(NOUNS[:nouns])} for You, Washable", category="a \u203a b \u203a c")
    bought = product("B", f"The 2 {' '.join(NOUNS[:shared]).upper()} for You, Washable", **fields)
    assert type_score(wanted, bought) == expected


def test_attributes_are_found_in_the_list_or_the_text():
    found = [{"attributes": ["hand made"]}, {"title": "Mug, Handmade"}, {"description": "HANDMADE."}]
    for fields in [*found, {"bullets": ["Nice.", "It is handmade."]}]:
        assert score(goal({}), product(), product(**fields), [], 9).reward_attributes == 1 / 3
    assert score(goal({}), product(), product(), [], 9).reward_attributes == 0


def test_the_formula():
    two, chosen = {"color": "grey", "size": "xl"}, ["xl", "grey"]
    three = two | {"count": "pack of 12"}
    whole, partial = product(attributes=["handmade", "glazed", "oven safe"]), product(attributes=["glazed"])
    assert score(goal(two), whole, whole, chosen, price=10) == (1, 1, 1, 1, 1, 1)
    assert score(goal(two), whole, whole, chosen, price=10.01) == (5 / 6, 1, 1, 1, 0, 1)
    assert score(goal(two), whole, whole, [], price=10) == (4 / 6, 1, 1, 0, 1, 1)
    assert score(goal(two), whole, partial, chosen, price=10) == (4 / 6, 1, 1 / 3, 1, 1, 1)
    assert score(goal(list(three.values())), whole, partial, chosen, price=10) == (4 / 7, 1, 1 / 3, 2 / 3, 1, 1)
    unrelated = partial._replace(asin="B", query="B", title="Ant")
    assert score(goal(three), product(title=" ".join(NOUNS[:6])), unrelated, chosen, price=10).reward == 2 / 7


def test_an_accent_counts_the_same_however_it_is_stored():
    joined, apart = "cr\xeape", "cre\N{COMBINING CIRCUMFLEX ACCENT}pe"
    wanted, bought = product("A", joined), product("B", apart)
    assert score(goal({}, [joined]), wanted, bought, [], 9).reward == 1
    assert similar(joined[1:4], apart[1:5])
