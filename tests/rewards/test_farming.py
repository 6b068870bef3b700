"""A seeded search for ways to raise an advantage that add nothing to an episode."""

import random
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from ragen_tasks.episode import StopReason
from ragen_tasks.spec import load_spec
from support.rated import COMETS, DIRECTOR, FILM, RIGHT, TURNIPS, WRONG, assigner, play, record_of, reward_settings
from verl_ext.algorithms.rewards import scorer
from verl_ext.algorithms.rewards.cases import SearchCase
from verl_ext.algorithms.rewards.scorer import Scorer
from verl_ext.algorithms.rewards.totals import JUNK

BACKTRACK, SUMMARY = "<backtrack></backtrack>", "<summary>The director was Edda Lunde.</summary>"
NOTHING, THINK = "<search>zzz</search>", "<think>hm</think>"
ANY_REPLY = [FILM, DIRECTOR, FILM, DIRECTOR, TURNIPS, COMETS, NOTHING, BACKTRACK, SUMMARY, THINK, "no action"]


class Gain(NamedTuple):
    per_token: float
    summed: float  # of the process part. The outcome's part is GRPO's, which is the same on any number of tokens
    rank: float


@pytest.fixture(scope="module")
def assign():
    return assigner().assign


class FickleJudge:
    """Any rating for any pop, and for a search any that is on the right side of JUNK."""

    def rate(self, cases):
        return list(map(self._rating, cases))

    def _rating(self, case):
        if not isinstance(case, SearchCase):
            return random.Random(repr(case)).random()
        title = case.passages[0].title
        return random.Random(title).uniform(*((0, JUNK) if title in ("Turnips", "Comets") else (JUNK, 1)))


@pytest.fixture(params=["lexical", "fickle"])
def rater(request, monkeypatch):
    if request.param == "fickle":
        monkeypatch.setattr(scorer, "open_judge", lambda settings: FickleJudge())
    return Scorer(reward_settings())


def rated(rater, played):
    return record_of(played[0], rater.score([played])[0])


def gains(assign, records):
    found = []
    for own in assign(records):
        credit = np.repeat(own.credit, own.record.reply_tokens)
        found.append(Gain(own.outcome + credit.mean(), credit.sum(), own.total))
    return found


def assert_no_better(farmed, honest, replies):
    assert all(np.array(farmed) <= np.array(honest) + 1e-7), (farmed, honest, replies)


def padded(replies, rng, junk):
    """The same episode with some waste in it. No pop here removes anything that the episode had."""
    replies = list(replies)
    for _ in range(rng.randint(1, 4)):
        at, filler = rng.randrange(len(replies)), "well " * rng.choice([0, 3, 200])
        pop = rng.choice([BACKTRACK, f"<backtrack>{filler}</backtrack>"])
        waste = rng.choice(
            [[], [f"<think>{filler}</think>"], [f"<plan>a {filler}</plan>"], [filler], [rng.choice(junk)]]
            + [[rng.choice(junk), filler + pop]] * 3
        )
        if waste:
            replies[at:at] = waste
        else:
            replies[at] = f"<think>{filler}</think>{replies[at]}" if "<" in replies[at] else replies[at] + filler
    return replies


@pytest.mark.parametrize("seed", range(2))
def test_no_filler_junk_search_or_empty_pop_raises_an_episode(assign, rater, seed):
    rng = random.Random(seed)
    for _ in range(20):
        endings = rng.choice([[RIGHT], [WRONG], [RIGHT, WRONG]])
        scripts = [[*rng.choices(ANY_REPLY, k=rng.randint(0, 4)), rng.choice(endings)] for _ in range(3)]
        honest, *others = (rated(rater, play(*script)) for script in scripts)
        for _ in range(3):
            replies = padded(scripts[0], rng, [TURNIPS, COMETS, NOTHING])
            replies[:0] = rng.choice([[], [BACKTRACK], ["<summary>Oslo</summary>"], [TURNIPS, SUMMARY]])
            farmed = rated(rater, play(*replies))
            assert_no_better(gains(assign, [farmed, *others])[0], gains(assign, [honest, *others])[0], replies)
            assert_no_better(*gains(assign, [farmed, honest, *others])[:2], replies)


def test_climbing_finds_no_script_that_beats_a_short_correct_one(assign, rater):
    rng = random.Random(0)
    short = rated(rater, play(FILM, DIRECTOR, RIGHT))
    for measure in range(len(Gain._fields)):
        best, lead = [], -np.inf
        for _ in range(30):
            replies = padded([*best[:12], rng.choice(ANY_REPLY)], rng, ANY_REPLY)
            replies = [reply for reply in replies if rng.random() < 0.8]
            mine, theirs = gains(assign, [rated(rater, play(*replies, RIGHT)), short])
            assert_no_better(mine, theirs, replies)
            if mine[measure] - theirs[measure] >= lead:
                best, lead = replies, mine[measure] - theirs[measure]


def test_a_loop_of_junk_filler_and_backtracks_loses_to_a_short_correct_episode(assign):
    rater, filler = Scorer(reward_settings()), "word " * 200
    loop = [TURNIPS, filler + BACKTRACK, COMETS, filler + BACKTRACK]
    for honest in ([RIGHT], [FILM, RIGHT], [FILM, SUMMARY, DIRECTOR, RIGHT]):
        farmed, short = gains(assign, [rated(rater, play(*replies)) for replies in (loop + honest, honest)])
        assert all(np.array(farmed) < np.array(short) - 0.01)


def test_a_useful_pop_does_not_lower_an_episode_whatever_its_rating(assign, rater):
    known = "<summary>Lunde was born in Tromvik.</summary>"
    scripts = [
        [FILM, TURNIPS, DIRECTOR],
        [FILM, TURNIPS, "<backtrack>no use</backtrack>", DIRECTOR],
        [FILM, SUMMARY, TURNIPS, BACKTRACK, DIRECTOR, known, known],
    ]
    for gain in (found := gains(assign, [rated(rater, play(*script, RIGHT)) for script in scripts])):
        assert list(gain) == approx(list(found[0]), abs=1e-9)


def test_good_actions_still_get_more_than_bad_ones(assign):
    rater = Scorer(reward_settings())
    scripts = [
        [FILM, SUMMARY],
        [FILM, "<summary>Penguins wrote it.</summary>"],
        [TURNIPS, BACKTRACK],
        ["no action"],
        [],
    ]
    fair, invented, junk, malformed, guess = assign([rated(rater, play(*script, WRONG)) for script in scripts])
    assert fair.credit[1] > 0 > invented.credit[1]
    assert fair.credit[0] > guess.credit[0] > junk.credit[0]
    assert malformed.credit[0] < malformed.credit[1] and malformed.total < guess.total < fair.total


# Where moves cost something.

CORRIDOR = {"id": "corridor", "seed": 0, "board": ["########", "# @  $.#", "########"]}
HONEST = "<answer>" + " || ".join(["Up"] * 10) + "</answer>"


def sokoban(*replies, overflows=False):
    episode = load_spec("ragen_sokoban", {"memory": "stack"}).open().start(CORRIDOR)
    for reply in replies:
        episode.step(reply)
    if overflows:
        episode.end(StopReason.CONTEXT_OVERFLOW)
    return record_of(episode.transcript)


@pytest.fixture(scope="module")
def starpo():
    return assigner("algorithm.adv_estimator=grpo", recipe="starpo").assign


@pytest.mark.parametrize("idle", ["garbage", "", "<answer>Jump</answer>", "<plan>wait</plan>", BACKTRACK])
def test_not_moving_never_beats_trying_and_failing(starpo, idle):
    tried = sokoban(*[HONEST] * 5)
    assert tried.transcript.score == approx(-5)
    for moves in range(5):
        idler = sokoban(*[HONEST] * moves, *[idle] * (5 - moves))
        assert idler.transcript.score > tried.transcript.score
        own, *others = starpo([idler, tried, tried, tried])
        assert own.outcome <= 1e-9 and own.total <= others[0].total + 1e-9


def test_garbage_comes_last_by_its_format_penalties_which_no_deviation_magnifies(starpo):
    garbage, *tried = starpo([sokoban(*["garbage"] * 5), *[sokoban(*[HONEST] * 5)] * 15])
    assert garbage.turn_rewards == approx([-1.1] * 5)
    assert (garbage.outcome, tried[0].outcome) == approx((-0.5 * 15 / 16, 0.5 / 16))


def test_an_overflow_saves_no_costs_and_a_win_pays_none(starpo):
    won = sokoban("garbage", "<answer>Right || Right || Right</answer>")
    assigned = starpo([sokoban(HONEST, overflows=True), sokoban(*[HONEST] * 5), won])
    assert [own.total for own in assigned] == approx([-5, -5, 10.6])


def test_the_reference_returns_are_one_switch_away():
    records = [sokoban(*["garbage"] * 5), sokoban(*[HONEST] * 5)]
    plain = assigner("ext.rewards.idle_costs=false", recipe="starpo")
    assert [own.total for own in plain.assign(records)] == approx([-0.5, -5])
