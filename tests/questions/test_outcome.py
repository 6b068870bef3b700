"""SQuAD's normalisation for published sets, and the strict one for users' own questions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.envs.qa.scores import answer_scores


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[("1990", "1990.0"), ("1,000", "1000"), ("1\u202f000", "1e3"), (".5", "0.50"), ("+5", "5"), ("-0", "0")],
        *[("12,5", "12.5"), ("1.234,5", "1,234.5"), ("\u22125", "-5"), ("-$5", "-5"), ("50%", "50"), ("١٢", "12")],
        *[("O'Hare", "O\u2019Hare"), ("OHare", "O\u2019Hare"), ("\u201cOslo\u201d", "oslo."), ("Os\u200blo", "Oslo")],
        *[("1990-1995", "1990\u20131995"), ("1990 - 1995", "1990-1995"), ("Jean Paul", "Jean\u2011Paul")],
        *[("e-mail", "email"), ("U.S.", "the US"), ("F16", "F-16"), ("c++.", "C++"), ("(A)", "A"), ("?", "?")],
        *[
            ("北京。", "北京"),
            ("1990 年", "\uff11990年"),
            ("STRASSE", "Straße"),
            ("Zoe\u0308", "Zoë"),
            ("1,2,3", "1, 2, 3"),
        ],
    ],
)
def test_strictly_the_same(answer, gold):
    assert answer_scores(answer, [gold], "strict") == {"em": 1, "f1": 1, "contains": 1}


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[("125", "12.5"), ("125", "12,5"), ("19900", "1990.0"), ("5", "-5"), ("5", ".5"), ("12", "1/2")],
        *[("12", "1-2"), ("345", "3:45"), ("C", "C++"), ("C#", "C++"), ("B", "B-"), ("Vitamin", "Vitamin A")],
        *[("<5", ">5"), ("v12", "v1.2"), ("1.23", "1.2.3"), ("x=5", "x=-5"), ("125km", "12.5km"), ("18", "18+")],
    ],
)
def test_what_only_squad_passes(answer, gold):
    assert [answer_scores(answer, [gold], name)["em"] for name in ("squad", "strict")] == [1, 0]


@pytest.mark.parametrize(("answer", "gold"), [("102", "10²"), ("11/2", "1½"), ("1" * 40, "1" * 39 + "2"), ("!", "?")])
def test_strictly_different(answer, gold):
    assert answer_scores(answer, [gold], "strict")["em"] == 0


@pytest.mark.parametrize(
    ("answer", "gold", "contained"),
    [
        ("She was born in Old Tromvik, I think.", "old tromvik", 1),
        ("Tromvik\u2014a town", "Tromvik", 1),
        ("Tromviken", "Tromvik", 0),
        ("the 1990s", "1990", 0),
        ("It is 12.5 m deep.", "12", 0),
        ("It is -5.", "5", 0),
        ("written in C++", "C", 0),
        ("灯塔由林小满设计", "林小满", 1),
    ],
)
def test_contains_takes_whole_words(answer, gold, contained):
    assert answer_scores(answer, ["other", gold], "strict")["contains"] == contained


def test_f1_counts_characters_where_there_are_no_spaces():
    assert answer_scores("北京市", ["北京"], "strict")["f1"] == 0.8


@given(st.text("aT é1.,-+e'²字"), st.text("aT é1.,-+e'²字"), st.sampled_from(["squad", "strict"]))
def test_an_exact_match_is_the_strictest_score(answer, gold, normalization):
    scores = answer_scores(answer, [gold], normalization)
    assert scores["em"] <= min(scores["f1"], scores["contains"]) <= 1
    assert answer_scores(gold, [gold], normalization)["em"] == 1
