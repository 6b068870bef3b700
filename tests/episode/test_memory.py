"""Every memory rule, on every kind of task."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks import load_task
from ragen_tasks.episode import Memory, StopReason
from ragen_tasks.episode.memory import MEMORIES
from ragen_tasks.errors import InputError
from ragen_tasks.metrics import instance_scores
from ragen_tasks.spec import load_spec
from support import ROOT
from support.pinned import QUESTION_ACTIONS, game_action
from verl_ext.warmup.lessons import play as teach

GUESS = ROOT / "examples/tasks/guess_number.yaml"
TASKS = ["ragen_sokoban", "ragen_frozenlake", "ragen_bandit", "ragen_webshop_mini", "agentic_rag_mini", GUESS]
RULES = [{"memory": "full"}, {"memory": "window", "history": 2}, {"memory": "stack"}, {"memory": "rewrite"}]
CORRIDOR = {"id": "corridor", "seed": 0, "board": ["#########", "#@    $.#", "#########"]}
RIGHT, SUMMARY, BACKTRACK = "<answer>Right</answer>", "<summary>I went right.</summary>", "<backtrack>no</backtrack>"


def in_corridor(*replies, **settings):
    episode = load_task("ragen_sokoban", **{"memory": "stack", "max_turns": 12, **settings}).start(CORRIDOR)
    for reply in replies:
        episode.step(reply)
    return episode


def texts(episode):
    return [message["content"] for message in episode.messages()]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["memory"])
@pytest.mark.parametrize("name", TASKS, ids=lambda name: getattr(name, "stem", name))
def test_the_transcript_rebuilds_every_context_and_the_rule_bounds_it(name, rule):
    task, rng = load_task(name, **rule), random.Random(0)
    most_turns = {"window": 2, "rewrite": 1}.get(rule["memory"], task.spec.max_turns)
    popped = 0
    for instance in task.instances("validation")[:8]:
        episode, shown = task.start(instance), []
        while not episode.done:
            shown.append(episode.messages())
            move = rng.choice(QUESTION_ACTIONS) if "search" in episode.tags else game_action(shown[-1], rng)
            episode.step(rng.choice([move, move, SUMMARY, BACKTRACK]))
        stored = type(episode.transcript).model_validate_json(episode.transcript.model_dump_json())
        assert shown == [stored.context(turn) for turn in range(len(shown))]
        assert max(map(len, shown)) <= 1 + 2 * most_turns
        popped += sum(turn.popped for turn in stored.turns)
    assert bool(popped) == (rule["memory"] == "stack" and task.spec.max_turns > 1)


@pytest.mark.parametrize("pop", [SUMMARY, BACKTRACK])
def test_a_pop_undoes_nothing_and_shows_the_state_again(pop):
    episode = in_corridor(RIGHT, pop)
    _, kept, observation = texts(episode)
    assert kept == pop and "#_P___XO#" in observation and observation.startswith("Turn 3 of 12.")
    assert "Nothing is undone" in episode.transcript.prompt


def test_a_memory_action_uses_a_turn_and_none_of_the_games_actions():
    episode = in_corridor(RIGHT, SUMMARY, "<plan>on</plan>", BACKTRACK, max_turns=4, max_actions=10)
    transcript = episode.transcript
    assert {re.search(r"left in the game: (\d+)", turn.observation)[1] for turn in transcript.turns[:3]} == {"9"}
    assert (transcript.stop_reason, transcript.score) == (StopReason.TURN_LIMIT, -0.1)
    scores = instance_scores([transcript])
    assert (scores["response_length"], scores["malformed_rate"], scores["pops"]) == (1, 0, 2)


def test_a_backtrack_pops_through_the_latest_move():
    assert in_corridor(RIGHT, RIGHT, "junk", BACKTRACK).transcript.in_view() == [0, 3]


@given(st.lists(st.sampled_from(["<answer>Up</answer>", SUMMARY, BACKTRACK, "junk"]), max_size=9))
def test_two_summaries_in_a_row_leave_one_entry(replies):
    assert len(in_corridor(*replies, SUMMARY, SUMMARY).transcript.stack()) == 1


def test_without_the_stack_a_memory_action_is_malformed():
    episode = in_corridor(RIGHT, SUMMARY, memory="full")
    assert not episode.transcript.turns[1].well_formed and "summary" not in episode.transcript.prompt


def test_rewrite_keeps_the_prompt_the_last_reply_and_its_observation():
    episode = in_corridor(f"<think>one</think>{RIGHT}", f"<think>two</think>{RIGHT}", memory="rewrite")
    prompt, reply, observation = texts(episode)
    assert "restate" in prompt and "#P____XO#" in prompt
    assert reply == f"<think>two</think>{RIGHT}" and "#__P__XO#" in observation


def test_mask_keeps_every_reply_and_the_last_observations():
    episode = in_corridor(RIGHT, RIGHT, RIGHT, memory="mask", history=2, memory_args={"mark": "..."})
    _, *replies = texts(episode)
    assert replies[::2] == [RIGHT] * 3 and replies[1] == "..." and "#__P__XO#" in replies[3]
    assert "#_P___XO#" in episode.transcript.context(2)[2]["content"]
    assert load_spec("memory_qa_mask", {"history": 1}).memory == "mask"


@pytest.mark.parametrize(
    ("reply", "note", "well_formed"),
    [
        ("<think>so</think><summary></summary><SUMMARY>Go right.</SUMMARY> Done", "Go right.", True),
        ("<summary>Go right.", "Go right.", True),
        ("Go right.", "Go right.", True),
        (RIGHT, RIGHT, False),
    ],
)
def test_the_reply_that_compact_asks_for_replaces_all_turns_and_moves_nothing(reply, note, well_formed):
    episode = in_corridor(RIGHT, memory="compact", memory_args={"reserve": 10**6})
    assert episode.asked == "summary" and "<summary>" in texts(episode)[-1] and "<answer>" not in texts(episode)[-1]
    episode.step(reply)
    _, kept, observation = texts(episode)
    assert kept == f"<summary>{note}</summary>" and "#_P___XO#" in observation and not episode.asked
    assert episode.transcript.turns[1].well_formed == well_formed


def test_compact_waits_until_room_is_short_and_leaves_the_last_turn_alone():
    assert not in_corridor(RIGHT, RIGHT, memory="compact").asked
    assert not in_corridor(RIGHT, memory="compact", memory_args={"reserve": 10**6}, max_turns=2).asked


def test_a_return_pops_back_through_its_branch():
    branch, back = "<branch>push</branch>", "<return>done</return>"
    episode = in_corridor(RIGHT, back, branch, RIGHT, branch, RIGHT, back, memory="fold")
    assert episode.transcript.in_view() == [0, 1, 2, 3, 6]
    episode.step(back)
    assert episode.transcript.in_view() == [0, 1, 7] and "#___P_XO#" in texts(episode)[-1]


def test_a_new_rule_needs_only_its_class_and_its_name(monkeypatch):
    class FirstAndLast(Memory):
        def drops(self, stack):
            return range(1, len(stack) - 1)

    monkeypatch.setitem(MEMORIES, "ends", FirstAndLast)
    assert in_corridor(RIGHT, RIGHT, RIGHT, RIGHT, memory="ends").transcript.in_view() == [0, 3]


@pytest.mark.parametrize("memory", ["stack", "rewrite", "mask", "compact", "fold"])
@pytest.mark.parametrize("name", ["ragen_sokoban", "ragen_webshop_mini", "agentic_rag_mini"])
def test_the_teachers_win_under_any_memory(name, memory):
    keys = {"mask": {"history": 1}, "compact": {"memory_args": {"reserve": 10**6}}}.get(memory, {})
    one_move = {"max_actions_per_turn": 1} if name != "agentic_rag_mini" and memory != "stack" else {}
    task = load_task(name, memory=memory, max_turns=20, **keys, **one_move)
    played = teach(task, task.instances("validation")[:20], 20, mistakes=0, seed=0)
    turns = [turn for transcript in played for turn in transcript.turns]
    assert all(transcript.success for transcript in played) and all(turn.well_formed for turn in turns)
    assert any(turn.is_edit for turn in turns)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ragen_sokoban", {"memory": "stak"}, "Did you mean 'stack'?"),
        ("ragen_sokoban", {"memory": "window"}, "needs `history`"),
        ("ragen_sokoban", {"memory": "stack", "history": 2}, "`history` is for `memory: window` or `memory: mask`"),
        ("ragen_sokoban", {"memory": "mask", "history": 0}, "needs `history`"),
        ("ragen_sokoban", {"memory_args": {"mark": "x"}}, "`memory: full` takes no `memory_args`"),
        ("ragen_sokoban", {"memory": "compact", "memory_args": {"reserv": 9}}, "Did you mean 'reserve'?"),
        ("ragen_sokoban", {"memory": "compact", "memory_args": {"reserve": -1}}, "memory_args: reserve: Input should"),
        ("ragen_sokoban", {"memory": "fold", "format": "raw"}, "Set `format: tags`"),
        ("ragen_sokoban", {"pop_rule": "one"}, "`pop_rule` is for `memory: stack`"),
        ("ragen_sokoban", {"memory": "rewrite", "think": False}, "Set `think: true`"),
        ("ragen_sokoban", {"memory": "stack", "format": "raw"}, "Set `format: tags`"),
        ("ragen_sokoban", {"format": "tag"}, "Did you mean 'tags'?"),
        ("agentic_rag_mini", {"format": "raw"}, "Set `format: tags`"),
        ("agentic_rag_mini", {"history": 0}, "would never see a result"),
        ("agentic_rag_mini", {"memory": "stack", "env": {"memory_actions": False}}, "contradicts"),
        ("agentic_rag_mini", {"pop_rule": "one", "env": {"pop_rule": "stretch"}}, "they differ"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_before_any_reply(name, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        task = load_task(name, **settings)
        task.start(task.instances("validation")[0])


def test_the_older_keys_are_other_names_for_the_new_ones():
    def spec(**settings):
        return load_spec("agentic_rag_mini", settings)

    assert spec(env={"memory_actions": False}) == spec(memory="full") != spec()
    assert spec(env={"pop_rule": "one"}) == spec(pop_rule="one") != spec()
    assert spec(history=2) == spec(memory="window", history=2)
