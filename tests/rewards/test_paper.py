"""AgenticRAG-R1's equations, against numbers worked out on paper."""

import json

import pytest
from pytest import approx

from ragen_tasks.errors import InputError
from support.rated import DIRECTOR, FILM, QUESTION, RIGHT, TURNIPS, WRONG, assigner, play, record_of, reward_settings
from support.verl_runs import varied
from verl_ext.algorithms.rewards import llm, scorer
from verl_ext.algorithms.rewards.cases import RewardError
from verl_ext.algorithms.rewards.scorer import Scorer
from verl_ext.trainer.credit.selection import Selector

BACKTRACK, SUMMARY = "<backtrack>no use</backtrack>", "<summary>The director was Edda Lunde.</summary>"
JUDGE = {"scheme": "paper", "judge": {"url": "http://127.0.0.1:1/v1", "model": "judge"}}
PRESET = ["agentic_rag_paper", "ext.rewards.judge=rouge_l"]


def paper(*overrides):
    return assigner("ext.rewards.judge=rouge_l", *overrides, recipe="agentic_rag_paper").assign


@pytest.fixture
def shown(monkeypatch):
    """The messages that an LLM judge gets. It answers 0.7."""
    sent = []

    async def ask(client, messages):
        sent.append(messages)
        return "That helps.\nScore: 0.7"

    monkeypatch.setattr(llm.JudgeClient, "ask", ask)
    return sent


def test_the_preset_has_the_papers_settings():
    config = varied(*PRESET, "data.train_batch_size=16")
    ext = config.ext
    assert ext.rewards.weights == {"format": 1, "retrieval": 1, "memory": 1}
    assert (ext.rewards.scheme, ext.rejection.rule, ext.rejection.keep) == ("paper", "paper", 0.6)
    assert Selector(config).quota == 10 and ext.specs()[0].outcome == "f1"  # 0.6 of 16, rounded up


def test_equations_4_to_6_rate_every_action_even_a_repeated_one(shown):
    [earned] = Scorer(reward_settings(**JUDGE)).score([play("hm", FILM, FILM, BACKTRACK, "<think>so</think>", RIGHT)])
    assert earned == {
        "format": [0, 0.5, 0.5, 0.5, 0.5, 1],
        "retrieval": [None, 0.7, 0.7, None, None, None],
        "memory": [None, None, None, 0.7, None, None],
    }


def test_the_judges_see_what_the_papers_do(shown):
    transcript, instance = play("<plan>film first</plan>", FILM, f"<think>enough</think>{SUMMARY}", RIGHT)
    Scorer(reward_settings(**JUDGE)).score([(transcript, instance)])
    search, pop = (json.loads(messages[1]["content"].replace("&lt;", "<")) for messages in shown)
    assert search == {
        "question": QUESTION["question"],
        "query": "harbour",
        "found": [": ".join(QUESTION["passages"][0])],
    }
    plan, replies = "<plan>film first</plan>", [turn.reply for turn in transcript.turns[:3]]
    assert json.loads(json.dumps(pop).replace("&gt;", ">")) == {
        "question": QUESTION["question"],
        "replies_so_far": replies,
        "stack_before": [plan, FILM, transcript.turns[1].observation],
        "summary": "The director was Edda Lunde.",
        "stack_after": [plan, SUMMARY],
    }
    assert all("0.1 to 0.3" in messages[0]["content"] and "Tromvik" not in str(messages) for messages in shown)


def test_the_papers_judge_answers_in_tenths():
    replies = ["Score: 1.0", "Relevance Score: 0.3", "**Score:** 0", "1"]
    assert [llm.read_score(reply, out_of=1) for reply in replies] == [1, 0.3, 0, 1]
    for reply in ("Score: 7", "Score: 1.5", "Score: 10"):
        with pytest.raises(RewardError, match="from 0 to 1:"):
            llm.read_score(reply, out_of=1)


def test_without_an_llm_a_search_earns_its_rouge_l_and_a_valid_pop_1():
    # The question has 5 terms, and the film's passage 12 with its title. "glass harbour" is in order in both.
    rater = Scorer(reward_settings(scheme="paper", judge="rouge_l"))
    assert isinstance(rater._judge, scorer.paper.RougeJudge)
    [earned] = rater.score([play(BACKTRACK, FILM, TURNIPS, BACKTRACK)])
    assert earned["retrieval"] == [None, approx(2 * 2 / (5 + 12)), 0, None] and earned["memory"] == [0, None, None, 1]


def pair(group="q"):
    """A correct episode of a search of 2 tokens and a conclusion of 1, and a wrong conclusion of 1."""
    searched = {"format": [0.5, 1], "retrieval": [0.5, None], "memory": [None, None]}
    guessed = {"format": [1], "retrieval": [None], "memory": [None]}
    return [
        record_of(play(FILM, RIGHT)[0], searched, group, 0, reply_tokens=[2, 1]),
        record_of(play(WRONG)[0], guessed, group, 1, reply_tokens=[1]),
    ]


def by_action(assigned):
    return [approx((own.outcome * own.outcome_mask + own.credit).tolist(), abs=1e-5) for own in assigned]


def test_equations_1_and_3_give_token_rewards_which_are_standardised_over_the_group():
    # The tokens earn 1 + (0.5 + 0.5) twice, 1 + 1, and 0 + 1. Their mean is 7/4 and their variance 3/16.
    root = 3**0.5
    assert by_action(paper()(pair())) == [[1 / root, 1 / root], [-root]]
    assert by_action(paper("algorithm.norm_adv_by_std_in_grpo=false")(pair())) == [[0.25, 0.25], [-0.75]]


def test_equation_7_scales_only_an_episode_that_is_over_its_budget():
    # The first sums to 2, so B = 1.5 leaves it 3/4 an action. Tokens: 7/4 three times, and 1. The mean is 25/16.
    assigned = paper("ext.rewards.limit=1.5", "algorithm.norm_adv_by_std_in_grpo=false")(pair())
    assert by_action(assigned) == [[3 / 16, 3 / 16], [-9 / 16]]
    assert [own.total for own in assigned] == approx([1.75, 1])


def test_equation_8_ranks_all_rollouts_of_the_batch():
    # Group a has the rewards 2 and 1: mean 3/2 and variance 1/4, so the scores are 2 and 1.75.
    # Group b has 1.8 twice, which is its score, and group c has 1 twice.
    wrong = play(WRONG)[0]
    records = pair("a")
    for group, earned in (("b", {"format": [1], "memory": [0.8]}), ("c", {"format": [1]})):
        records += [record_of(wrong, earned, group, sample) for sample in (0, 1)]
    sizes = ["data.train_batch_size=3", "actor_rollout_ref.rollout.n=2", "ext.rejection.keep=0.3"]
    selector = Selector(varied(*PRESET, *sizes))
    kept, _ = selector.select({f"{record.group}{record.sample}": record for record in records})
    assert list(kept) == ["a0", "b0"]


def test_a_switch_leaves_backtracked_actions_out_of_the_outcomes_gradient():
    right, wrong = (record_of(play(FILM, SUMMARY, TURNIPS, BACKTRACK, DIRECTOR, end)[0]) for end in (RIGHT, WRONG))
    for assign in (paper, lambda *overrides: assigner(*overrides).assign):
        plain = "algorithm.norm_adv_by_std_in_grpo=false"
        assert by_action(assign(plain)([right, wrong]))[0] == [0.5] * 6
        masked = assign(plain, "ext.rewards.mask_backtracked=true")([right, wrong])
        assert by_action(masked) == [[0.5, 0.5, 0, 0.5, 0.5, 0.5], [-0.5, -0.5, 0, -0.5, -0.5, -0.5]]


@pytest.mark.parametrize("override", ["ext.rewards.scheme=paper", "ext.gigpo=1"])
def test_forms_of_grpo_are_refused_under_another_estimator(override):
    with pytest.raises(InputError, match=r"form of GRPO. Set algorithm.adv_estimator=grpo"):
        assigner(override, recipe="starpo")
