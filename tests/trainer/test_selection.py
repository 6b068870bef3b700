import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from ragen_tasks.episode import Transcript, Turn
from ragen_tasks.errors import InputError
from support.verl_runs import varied
from verl_ext.trainer.credit.selection import Selector
from verl_ext.trainer.rollout.records import EpisodeRecord

RULES = ["upper_bound", "paper", "spread", "top_p", "softmax_top_p", "none"]
JUNK_SEARCH = 0.2 * 0.3 / 2  # what an episode with one is worth
MINI_BATCH = "actor_rollout_ref.actor.ppo_mini_batch_size"


def selector(*overrides):
    sizes = ["data.train_batch_size=4", "actor_rollout_ref.rollout.n=4"]
    return Selector(varied("agentic_rag", *sizes, *overrides))


def batch(searches=None, task="qa", **outcomes):
    """Episodes of a search of 3 tokens and a conclusion of 1, in rows of 10. `searches` gives some their reward."""

    def record(group, i, outcome):
        turns = [Turn(reply="", kept="", well_formed=True, reward=reward) for reward in (0, outcome)]
        return EpisodeRecord(
            transcript=Transcript(task=task, instance=group, rollout=i, prompt="", turns=turns, success=outcome >= 1),
            index=0,
            sample=i,
            group=group,
            process_rewards={"retrieval": [(searches or {}).get(f"{group}{i}", 0), None]},
            reply_tokens=[3, 1],
            packed_tokens=10,
        )

    return {
        f"{group}{i}": record(group, i, outcome) for group, own in outcomes.items() for i, outcome in enumerate(own)
    }


def groups(kept):
    return "".join(sorted({key[0] for key in kept}))


MIXED = batch(a=[1, 1, 1, 1], b=[1, 1, 1, 0], c=[1, 0, 0, 0], d=[0, 0, 0, 0])


def test_each_dropped_episode_has_its_reason():
    own = selector("ext.rejection.rule=spread")
    kept, _ = own.select(MIXED)
    assert own.rejected.keys() == MIXED.keys() - kept
    assert re.search(r"kept 8 of 16 .* rule spread .* mean 1\.03 and standard deviation 0$", own.rejected["a0"])


def test_by_default_an_all_correct_group_goes_before_a_hard_one():
    kept, metrics = selector().select(MIXED)  # by the bound alone, a's 1 would beat c's 0.68
    assert (groups(kept), len(kept)) == ("bc", 8)
    assert metrics == {
        "ext/kept_fraction": 0.5,
        "ext/kept_token_fraction": 0.5,
        "ext/reward_before_rejection": approx(0.5 + JUNK_SEARCH),
        "ext/reward_after_rejection": approx(0.5 + JUNK_SEARCH),
        "ext/outcome_spread_fraction": 0.5,
        "ext/positive_advantage_kept": 1,
        "ext/negative_advantage_kept": 1,
        "ext/reward/retrieval": 0,
    }
    assert groups(selector("ext.rejection.keep=0.25").select(MIXED)[0]) == "b"


def test_k_weighs_spread_against_the_mean():
    episodes = batch(a=[0.9, 0.9, 0.8, 0.8], b=[1, 1, 0, 0])
    for k, best in ((0, "a"), (1, "b")):
        assert groups(selector("ext.rejection.keep=0.25", f"ext.rejection.k={k}").select(episodes)[0]) == best


def test_where_outcomes_are_equal_better_searches_get_more_and_their_group_is_kept():
    episodes = batch({"d0": 1}, a=[1, 1, 1, 1], d=[0, 0, 0, 0])
    kept, _ = selector("ext.rejection.keep=0.25").select(episodes)
    assert groups(kept) == "d"
    assert [[kept[key].outcome, *kept[key].credit] for key in ("d0", "d1")] == [
        approx([0, 0.15 / 4, -0.15 * 3 / 4]),  # the searches are 0.15 above the baseline and 0.05 under it
        approx([0, -0.05 / 4 + JUNK_SEARCH - 0.2, 0.05 * 3 / 4 + JUNK_SEARCH - 0.2]),
    ]


def test_the_papers_rule_keeps_single_episodes_with_their_whole_groups_statistics():
    kept, metrics = selector("ext.rejection.rule=paper").select(MIXED)
    assert sorted(kept) == ["a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"]
    kept, metrics = selector("ext.rejection.rule=paper", "ext.rejection.keep=0.25").select(
        batch(b=[1, 1, 1, 0], c=[1, 1, 1, 0])
    )
    assert {key: own.outcome for key, own in kept.items()} == approx(dict.fromkeys(["b0", "b1", "b2", "c0"], 0.5), 1e-5)
    assert (metrics["ext/positive_advantage_kept"], metrics["ext/negative_advantage_kept"]) == (approx(4 / 6), 0)
    assert metrics["ext/reward_after_rejection"] - metrics["ext/reward_before_rejection"] == approx(0.25)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("ext.rejection.rule=spread ext.rejection.keep=0.25", "c"),
        (f"ext.rejection.rule=top_p {MINI_BATCH}=1", "bcd"),
        (f"ext.rejection.rule=top_p {MINI_BATCH}=1 ext.rejection.top_p=0.5", "bc"),
        ("ext.rejection.rule=top_p", "abcd"),
        (f"ext.rejection.rule=softmax_top_p {MINI_BATCH}=1", "abcd"),
        (f"ext.rejection.rule=softmax_top_p {MINI_BATCH}=1 ext.rejection.top_p=0.8", "bcd"),
        ("ext.rejection.rule=none", "abcd"),
        (f"ext.rejection.rule=spread ext.rejection.keep=0.25 {MINI_BATCH}=2", "bc"),
        (
            "ext.rejection.keep=0.25 algorithm.adv_estimator=gae critic.ppo_mini_batch_size=2",
            "bc",
        ),
    ],
)
def test_the_other_rules_and_whole_mini_batches(overrides, expected):
    episodes = batch(a=[1, 1, 1, 1], b=[1, 1, 1, 0], c=[1, 1, 0, 0], d=[0.8, 0, 0, 0])  # spreads 0, 0.5, 0.58, 0.4
    assert groups(selector(*overrides.split()).select(episodes)[0]) == expected


@pytest.mark.parametrize("rule", RULES)
def test_a_batch_with_nothing_to_learn_from_warns_and_keeps_a_mini_batch(rule, caplog):
    chooser = selector(f"ext.rejection.rule={rule}")
    chooser.select(MIXED)
    assert "nothing to learn" not in caplog.text
    kept, metrics = chooser.select(batch(**dict.fromkeys("abcd", (0, 0, 0, 0))))
    assert "nothing to learn" in caplog.text
    assert (
        len(kept) == (16 if rule in ("none", "softmax_top_p") else 8) and "ext/positive_advantage_kept" not in metrics
    )


def test_single_rollouts_are_never_ranked_by_their_reward():
    kept, _ = selector("actor_rollout_ref.rollout.n=1").select(batch(a=[1], b=[0], c=[1], d=[0]))
    assert {key: own.outcome for key, own in kept.items()} == dict.fromkeys(["a0", "b0", "c0", "d0"], 0)


@pytest.mark.parametrize("rule", RULES)
def test_row_order_changes_nothing(rule):
    chooser = selector(f"ext.rejection.rule={rule}")

    def select(items):
        kept, metrics = chooser.select(dict(items))
        return {key: [own.outcome, *own.credit] for key, own in kept.items()}, metrics

    @settings(max_examples=25)
    @given(st.integers())
    def check(seed):
        rng = random.Random(seed)
        outcomes = {group: rng.choices([0, 1 / 3, 1], k=rng.randint(1, 4)) for group in "abcd"}
        items = list(batch({key: rng.choice([0, 0.1, 0.7]) for key in MIXED}, **outcomes).items())
        assert select(rng.sample(items, len(items))) == select(items)

    check()


def test_in_a_mix_the_task_with_the_largest_rewards_does_not_take_every_place():
    large = batch(task="large", a=[10, 10, 0, 0], b=[10, 10, 10, 8])
    small = batch(task="small", c=[1, 1, 0, 0], d=[1, 1, 1, 0.8])
    kept, metrics = selector("ext.rejection.rule=spread").select(large | small)
    assert (groups(kept), metrics["ext/large/kept_fraction"], metrics["ext/small/kept_fraction"]) == ("ac", 0.5, 0.5)


@pytest.mark.parametrize("rule", ["upper_bound", "spread", "top_p", "paper"])
@pytest.mark.parametrize("losses", [[-0.5, -0.5, -0.5, -0.45], [-5, -5, -0.5, -0.5], [0, 0, 0, 0.9]])
def test_in_a_mix_a_tasks_only_group_is_not_kept_for_being_alone(rule, losses):
    episodes = batch(task="alone", a=losses) | batch(task="lake", b=[1, 0, 0, 0], c=[1, 1, 0, 0], d=[0, 0, 0, 0])
    overrides = [f"ext.rejection.rule={rule}", "ext.rejection.top_p=0.5", f"{MINI_BATCH}=2"]
    kept, _ = selector(*overrides).select(episodes)
    assert groups(kept) == "bc" or (rule == "paper" and max(losses) > 0 and {"b0", "c0", "c1"} <= kept.keys())


def own_rule(folder, source):
    (folder / "rules.py").write_text(source)
    return selector(f"ext.rejection.rule={folder}/rules.py:rule", "ext.hang_seconds=0.5")


def test_a_users_rule_scores_each_group_and_the_best_are_kept(tmp_path):
    source = "def rule(rewards, transcripts):\n    transcripts[0].turns.clear()\n    return {}"
    assert groups(own_rule(tmp_path, source.format("-rewards.mean()")).select(MIXED)[0]) == "cd"
    (other := tmp_path / "other").mkdir()
    assert groups(own_rule(other, source.format("transcripts[1].instance in 'ad'")).select(MIXED)[0]) == "ad"
    assert MIXED["a0"].transcript.turns


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return 1 / 0", "on qa instance 'a', gave no score: ZeroDivisionError"),
        ("return rewards", "It must give one number for the group"),
        ("return float('nan')", "gave nan"),
        ("return None", "gave None"),
        ("while transcripts[0].instance == 'a': pass", "no answer in 0.5 s"),
    ],
)
def test_a_users_rule_that_gives_no_number_stops_the_run(tmp_path, body, said):
    with pytest.raises(RuntimeError, match=re.escape(said)):
        own_rule(tmp_path, f"def rule(rewards, transcripts):\n    {body}").select(MIXED)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def rule(rewards): pass", "(rewards, transcripts)"),
        ("rule = 1", "must be a function"),
        ("def rules(): pass", "'rules'"),
    ],
)
def test_a_users_rule_is_checked_at_the_start(tmp_path, source, said):
    with pytest.raises(InputError, match=re.escape(said)):
        own_rule(tmp_path, source)
