import re
import sys

import pytest
from pytest import approx

from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import rated
from support.rated import COMETS, DIRECTOR, FILM, QUESTION, RIGHT, TURNIPS, WRONG, play, reward_settings
from support.unruly import spin
from verl_ext.algorithms.rewards import scorer
from verl_ext.algorithms.rewards.cases import RewardError
from verl_ext.algorithms.rewards.scorer import Scorer
from verl_ext.algorithms.rewards.totals import process_worth

SETTINGS = reward_settings()
BACKTRACK, SUMMARY = "<backtrack>no use</backtrack>", "<summary>The director was Edda Lunde.</summary>"
FILM_TEXT, DIRECTOR_TEXT, _, COMET_TEXT = (text for _, text in QUESTION["passages"])


def rewards(*replies, **changes):
    return Scorer(reward_settings(**changes)).score([play(*replies)])[0]


def summary(text):
    return f"<summary>{text}</summary>"


@pytest.fixture
def generous(monkeypatch):
    """A judge that gives everything full marks. Holds the batches that it was sent."""

    class Generous(list):
        def rate(self, cases):
            self.append(cases)
            return [1.0] * len(cases)

        def __bool__(self):
            return True

    monkeypatch.setattr(scorer, "open_judge", lambda settings: judge)
    return (judge := Generous())


def test_each_reward_goes_to_the_action_that_earned_it():
    # The question's terms are town, director, glass, harbour and born. The film's passage has three and is named.
    # The director's has one, and the film's passage leads to it. The summary is one of the film's sentences.
    assert rewards("hm", TURNIPS, BACKTRACK, FILM, SUMMARY, DIRECTOR, RIGHT) == {
        "format": [0, 1, 1, 1, 1, 1, 1],
        "retrieval": [None, 0, None, approx(0.8), None, approx(0.6), None],
        "memory": [None, None, 0.5, None, 1, None, None],
    }


def test_the_agents_own_words_do_not_make_a_passage_relevant():
    assert rewards("<think>It must be Edda Lunde</think>", DIRECTOR)["retrieval"] == [None, approx(0.1)]


def test_throwing_evidence_away_and_inventing_facts_earn_little():
    assert rewards(FILM, BACKTRACK)["memory"][1] == approx(0.2)
    assert rewards(FILM, summary("Penguins wrote the music."))["memory"][1] == 0
    assert rewards(FILM, summary("Lunde"))["memory"][1] == approx(1 / 3)


@pytest.mark.parametrize(
    ("replies", "kind"),
    [
        ([FILM, FILM], "retrieval"),
        ([FILM, "<search>drama prizes</search>"], "retrieval"),
        ([FILM, BACKTRACK, FILM], "retrieval"),
        (["<search>zzz</search>"], "retrieval"),
        ([BACKTRACK], "memory"),
        (["<think>x</think>", BACKTRACK], "memory"),
        ([TURNIPS, BACKTRACK, TURNIPS, BACKTRACK], "memory"),
        ([FILM, SUMMARY, summary("It won two prizes.")], "memory"),
        ([FILM, summary("")], "format"),
        ([FILM, summary("... the, of it")], "memory"),
        ([FILM, summary(QUESTION["question"])], "memory"),
        ([FILM, summary(FILM_TEXT)], "memory"),
        ([FILM, summary(f"Glass Harbour (film): {FILM_TEXT}")], "memory"),
        (["<plan>p</plan>", FILM, DIRECTOR, summary(FILM_TEXT + DIRECTOR_TEXT)], "memory"),
        ([COMETS, summary(COMET_TEXT[:250])], "memory"),
        ([FILM, SUMMARY, DIRECTOR, SUMMARY], "memory"),
    ],
)
def test_farming_earns_nothing_even_from_a_judge_that_likes_everything(generous, replies, kind):
    assert rewards(*replies)[kind][-1] == 0


def test_honest_actions_do_reach_that_judge(generous):
    earned = rewards(TURNIPS, BACKTRACK, FILM, SUMMARY, DIRECTOR, summary("Lunde was born in Tromvik."))
    assert (earned["retrieval"][::2], earned["memory"][1::2]) == ([1, 1, 1], [1, 1, 1])


def test_merging_summaries_is_not_rated(generous):
    found = [FILM, SUMMARY, DIRECTOR, summary("Lunde was born in Tromvik.")]
    assert rewards(*found, summary("Director Edda Lunde was born in Tromvik."))["memory"][-1] is None
    assert rewards(*found, summary("Lunde " * 20))["memory"][-1] == 0


def test_a_fair_summary_of_several_searches_earns_more_than_erasing_junk():
    fair = rewards(FILM, DIRECTOR, summary("Edda Lunde, the director, was born in Tromvik."))["memory"][-1]
    assert (fair, rewards(TURNIPS, "<backtrack></backtrack>")["memory"][-1]) == (1, 0.5)


def test_a_passage_without_a_title_can_be_fully_relevant():
    untitled = {**QUESTION, "passages": [["", "The director of Glass Harbour was born in the town of Tromvik."]]}
    assert Scorer(SETTINGS).score([play(FILM, instance=untitled)])[0]["retrieval"] == [1]


def test_parallel_searches_are_rated_together(generous):
    transcript, instance = play(TURNIPS)
    transcript.turns[0].calls.extend(play(FILM)[0].turns[0].calls)
    Scorer(SETTINGS).score([(transcript, instance)])
    [[case]] = generous
    assert case.query == "turnips\nharbour" and [p.title for p in case.passages] == ["Turnips", "Glass Harbour (film)"]


def test_an_episodes_process_rewards_as_one_number():
    # One malformed reply halves the first. The best search is 0.8, and 0.15 is half a junk search.
    earned = {"format": [1, 0, 1, 1], "retrieval": [0.8, None, 0.15, None], "memory": [None, None, None, 0.1]}
    assert process_worth(earned, SETTINGS.weights, limit=0.5) == approx(0.1 / 2 + 0.2 * 0.8 / 1.5 + 0.2)
    no_search = {"format": [1], "retrieval": [None], "memory": [None]}
    assert process_worth(no_search, SETTINGS.weights, limit=0.1) == approx((0.1 + 0.2 * 0.3 + 0.2) / 5)


def test_cases_are_sent_together_and_once(generous):
    rater = Scorer(SETTINGS)
    rater.score([play(FILM, RIGHT), play(FILM, WRONG), play(TURNIPS, BACKTRACK)])
    rater.score([play(FILM, DIRECTOR)])
    rater.score([play(FILM, DIRECTOR)])
    assert list(map(len, generous)) == [3, 1]


def test_a_reward_of_weight_zero_is_not_computed(generous):
    assert list(rewards(FILM, SUMMARY, retrieval=0, format=0)) == ["memory"]
    assert list(rewards(FILM, SUMMARY, retrieval=0, memory=0)) == ["format"]
    assert [[type(case).__name__ for case in batch] for batch in generous] == [["PopCase"]]


def test_a_game_earns_the_format_reward_alone():
    task = load_spec("ragen_sokoban").open()
    instance = task.instances("validation")[0]
    episode = task.start(instance, 0)
    episode.step("no move")
    assert Scorer(SETTINGS).score([(episode.transcript, instance)]) == [{"format": [0]}]


def game_rewards(*replies):
    """In a corridor under the stack, where Up meets a wall."""
    task = load_spec("ragen_sokoban", {"memory": "stack", "max_turns": 9}).open()
    instance = {"id": "corridor", "seed": 0, "board": ["########", "# @  $.#", "########"]}
    episode = task.start(instance)
    for reply in replies:
        episode.step(reply)
    return Scorer(SETTINGS).score([(episode.transcript, instance)])[0]


@pytest.mark.parametrize(
    ("moves", "pop", "earned"),
    [
        ("Up", BACKTRACK, 1),
        ("Up || Right", BACKTRACK, 0.5),
        ("Right", BACKTRACK, 0),
        ("Right", summary("Right"), 1),
        ("Right", summary("Right penguins"), 0.5),
        ("Right", summary("Penguins"), 0),
    ],
)
def test_under_the_stack_a_game_earns_the_memory_reward(moves, pop, earned):
    assert game_rewards(f"<answer>{moves}</answer>", pop) == {"format": [1, 1], "memory": [None, approx(earned)]}


def test_a_pop_that_removes_no_move_earns_nothing(generous):
    assert game_rewards(BACKTRACK, "junk", summary("Right"), summary("Left"))["memory"] == [0, None, 0, 0]


def test_a_judge_is_shown_no_more_of_a_passage_than_the_policy_was(generous):
    long = ["Glass Harbour", "A drama. " * 300 + "Its director was born in Tromvik."]
    Scorer(SETTINGS).score([play(FILM, instance={**QUESTION, "passages": [long]})])
    [[case]] = generous
    assert "A drama." in case.passages[0].text and "Tromvik" not in case.passages[0].text


def custom(function):
    return {"custom": {"mine": {"function": function, "weight": 0.1}}}


@pytest.mark.parametrize("path", ["support.rated.brevity", "support.rated:brevity", f"{rated.__file__}:brevity"])
def test_a_users_reward_plugs_in_by_import_path(path):
    assert rewards(FILM, SUMMARY, **custom(path))["mine"] == [1, 0]


@pytest.mark.parametrize("result", [[2.0], [float("nan")], ["1"], [1, 1], 0.5, None])
def test_a_users_reward_that_breaks_its_contract_fails_the_episode(monkeypatch, result):
    monkeypatch.setattr(sys.modules["support.rated"], "brevity", lambda transcript, instance: result)
    error = rewards(RIGHT, **custom("support.rated.brevity"))
    assert isinstance(error, RewardError) and "ext.rewards.custom.mine" in str(error)


def test_a_users_reward_that_hangs_fails_only_its_episode(monkeypatch):
    def stuck_on_long_episodes(transcript, instance):
        while len(transcript.turns) > 1:
            pass
        return [1]

    monkeypatch.setattr(sys.modules["support.rated"], "brevity", stuck_on_long_episodes)
    scorer = Scorer(reward_settings(**custom("support.rated.brevity")), hang_seconds=1)
    hung, fine = scorer.score([play(FILM, RIGHT), play(RIGHT)])
    assert "no answer in 1 s" in str(hung) and fine["mine"] == [1]


def test_when_every_call_hangs_the_rest_of_the_batch_is_not_waited_for(monkeypatch):
    tried = []
    monkeypatch.setattr(rated, "brevity", lambda transcript, instance: tried.append(1) or spin())
    results = Scorer(reward_settings(**custom("support.rated.brevity")), hang_seconds=0.3).score([play(RIGHT)] * 50)
    assert all("no answer in 0.3 s" in str(result) for result in results) and len(results) == 50
    assert len(tried) == scorer.MAX_HANGS_IN_A_ROW


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (custom("support.rated.absent"), "support.rated has no 'absent'"),
        (custom("support.rated"), "must be a function"),
        ({"custom": {"format": {"function": "f", "weight": 1}}}, "name of a built-in"),
        ({"judge": "cross-encoder"}, "Did you mean 'cross_encoder'?"),
        ({"judge": "localhost:8000"}, "give an OpenAI-compatible API"),
        ({"judge": "http://127.0.0.1:1/v1"}, "model: NAME"),
        ({"judge": {"url": "http://127.0.0.1:1/v1"}}, "judge: model: Field required"),
        ({"reranker": "mine"}, "is for judge=cross_encoder"),
        ({"judge": {"url": "http://me:secret@127.0.0.1:1/v1", "model": "big"}}, "may hold no key"),
        ({"memory": -1}, "memory: Input should be greater than or equal to 0"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Scorer(reward_settings(**changes))
