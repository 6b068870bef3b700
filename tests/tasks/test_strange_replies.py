"""No reply crashes or stalls an episode, in any kind of task."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.episode import Transcript
from ragen_tasks.spec import load_spec
from support import ROOT
from verl_ext.algorithms.rewards.scorer import Scorer
from verl_ext.algorithms.rewards.settings import RewardSettings

TASKS = [
    *("ragen_bandit", "ragen_sokoban", "ragen_frozenlake", "ragen_webshop_mini", "agentic_rag_mini"),
    *("ragen_sokoban stack", "ragen_webshop_mini stack", "agentic_rag_mini rewrite"),
    *(f"examples/tasks/{name}.yaml" for name in ("blackjack", "guess_number")),
]
TAGS = ("think", "answer", "search", "summary", "backtrack", "plan", "conclusion")
WORDS = [
    *("Up", "left", "Dragon", "Hit", "50", "-1", "1e999", "²", "||", "search[", "click[", "]", "Buy Now", "next >"),
    *("mentor of", "shirt", "<|im_end|>", "[INST]", "{0}", "%s", "\\", "\ud800", "\0", "\u2028", *"<>/|[ \n"),
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=5).map("".join)
BLOCKS = st.builds("<{0}>{1}</{0}>".format, st.sampled_from(TAGS), TEXTS)
STRAYS = st.builds("<{}{}>".format, st.sampled_from(["", "/"]), st.sampled_from(TAGS))
REPLIES = st.none() | st.lists(BLOCKS | BLOCKS | STRAYS | TEXTS, max_size=3).map("".join)

REWARDS = RewardSettings(format=1, retrieval=1, memory=1, limit=1)


@cache
def opened(case):
    name, _, memory = case.partition(" ")
    task = load_spec(ROOT / name if "/" in name else name, {"memory": memory} if memory else {}).open()
    return task, task.instances("validation")[0]


def play(name, replies):
    task, instance = opened(name)
    episode = task.start(instance, 0)
    for turn in range(episode.max_turns):
        if not episode.done:
            episode.step(replies[turn % len(replies)])
    transcript = episode.transcript
    assert episode.done and transcript.failure is None
    assert Transcript.model_validate_json(transcript.model_dump_json()) == transcript
    assert not any("<|im_end|>" in turn.kept + turn.observation for turn in transcript.turns)
    [rewards] = Scorer(REWARDS).score([(transcript, instance)])
    assert all(value is None or 0 <= value <= 1 for own in rewards.values() for value in own)


@pytest.mark.parametrize("name", TASKS)
@given(replies=st.lists(REPLIES, min_size=1, max_size=5))
def test_any_replies_end_in_a_sound_transcript(name, replies):
    play(name, replies)


@pytest.mark.parametrize("name", ["ragen_sokoban stack", "ragen_webshop_mini", "agentic_rag_mini", TASKS[-1]])
@pytest.mark.parametrize("unit", ["<", "<think>", "<answer>", "<think></think>", "Up||", "click[", "9", " ", "the a"])
def test_so_do_replies_that_would_hang_a_quadratic_parser(name, unit):
    flood = unit * (200_000 // len(unit))
    play(name, [flood, f"<search>{flood}</search>", f"<summary>{flood}</summary>", f"<answer>{flood}</answer>"])
