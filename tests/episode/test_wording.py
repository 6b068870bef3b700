"""What prompts and feedback say of the form of a reply, and which slips are read all the same."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks import load_task
from ragen_tasks.episode import Reply
from ragen_tasks.episode.formats.parsing import parse_reply
from ragen_tasks.spec import load_spec, shipped_tasks
from support.own_code import CORRIDOR, QUESTION, played
from support.pinned import spec_of

PLAIN = {"env": {"mode": "no_retrieval"}}
_WORDS = r"query|answer|steps|facts|reason\w*|result|subtask|(?:your|the|an?) [^<]*|"
PLACEHOLDERS = rf"<(\w+)>({_WORDS})</\1>|\[(your )?(words|label)\]"


def first_turn(name, reply, **keys):
    return played(load_task(name, **keys), [reply]).turns[0]


@pytest.mark.parametrize(
    ("name", "reply", "moves"),
    [
        ("ragen_sokoban", "<answer>Up", ["Up"]),
        ("ragen_sokoban", "<think>a</think> <answer>Up || Left</answer", ["Up", "Left"]),
        ("ragen_sokoban", "<answer>Up<answer>", ["Up"]),
        ("ragen_sokoban", "Inside <answer></answer>: <answer>Up</answer>", ["Up"]),
        ("ragen_sokoban", "<answer>Down, left.</answer>", ["Down", "Left"]),
        ("agentic_rag_mini", "No <search> needed. <Conclusion>Ada</conclusion>", ["Ada"]),
        ("agentic_rag_mini", "<search> </search><conclusion>Ada, Lunde", ["Ada, Lunde"]),
    ],
)
def test_a_slip_is_read_unless_the_task_is_strict(name, reply, moves):
    assert [call.text for call in first_turn(name, reply).calls] == moves
    assert not first_turn(name, reply, strict=True).moves


@pytest.mark.parametrize("name", ["ragen_sokoban", "agentic_rag_mini"])
def test_a_line_of_the_prompt_that_only_names_a_tag_is_no_action_when_it_is_repeated(name):
    task = load_task(name, memory="stack")
    transcript = played(task, [""])
    lines = f"{transcript.prompt}\n{transcript.turns[0].observation}".splitlines()
    naming = [line for line in lines if "<" in line and "</" not in line]
    assert len(naming) > 4 and not any(played(task, [line]).turns[0].well_formed for line in naming)


def test_the_papers_games_are_strict():
    games = [name for name in shipped_tasks() if name.startswith("ragen_")]
    assert all(load_spec(name).strict == ("_paper" in name) for name in games)


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        (Reply("<answer>Up || Le", cut=True), "cut off at the token limit"),
        ("<think>Is it <answer>Up", "never closed its reasoning"),
        ("<answer></answer>", "tags were empty"),
        ("Up", "had no <answer> tag"),
        ("<answer>Go up</answer>", "These are not actions: 'Go up'."),
    ],
)
def test_feedback_says_what_was_wrong(reply, feedback):
    turn = first_turn("ragen_sokoban", reply)
    assert not turn.actions and feedback in turn.observation


@pytest.mark.parametrize(
    ("reply", "prefill"), [("Ada", None), ("<think>Hm.</think> Ada", None), ("Answer: Ada", "Answer:")]
)
def test_a_bare_answer_counts_where_it_is_the_only_action(reply, prefill):
    assert played(load_task("agentic_rag_mini", prefill=prefill, **PLAIN), [reply]).answer == "Ada"
    assert played(load_task("agentic_rag_mini", prefill=prefill), [reply]).answer is None


def test_a_teachers_bare_answer_starts_with_the_prefill():
    task = load_task("agentic_rag_mini", prefill="Answer:", **PLAIN)
    assert task.start(QUESTION).format.write("conclusion", " Ada") == "Answer: Ada"


@pytest.mark.parametrize("keys", [{}, {"format": "tool_calls"}])
@pytest.mark.parametrize("name", ["ragen_sokoban", "agentic_rag_mini"])
def test_the_last_turn_is_announced(name, keys):
    turns = played(load_task(name, max_turns=3, **keys), [""] * 3).turns
    assert ["This is your last turn" in turn.observation for turn in turns] == [False, True, False]


@pytest.mark.parametrize("name", [name for name in shipped_tasks() if load_spec(name).format == "tags"])
def test_no_prompt_ends_in_an_action_or_shows_a_placeholder(name):
    task = spec_of(name).open()
    instance = {"agentic_rag": QUESTION, "sokoban": CORRIDOR}.get(task.spec.kind) or task.instances("validation")[0]
    transcript = played(task, ["", "<answer>nothing</answer>"], instance)
    tags = task.start(instance).tags
    for text in [transcript.prompt, *(turn.observation for turn in transcript.turns)]:
        assert not re.search(PLACEHOLDERS, text) and not parse_reply(text.rpartition("\n")[2], tags).block


PIECES = ["<search>", "</search>", "<conclusion>", "</conclusion>", "<think>", "</think>", "</sea", "a", " "]


@pytest.fixture(scope="module")
def syntax():
    return load_task("agentic_rag_mini").start(QUESTION).format


@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join), st.booleans())
def test_what_is_kept_of_a_mended_reply_is_read_the_same(syntax, reply, is_whole):
    reading = syntax.read(syntax.mend(reply, is_whole))
    if reading.calls and "<" not in reading.calls[0].text:
        assert syntax.read(reading.kept).calls == reading.calls
