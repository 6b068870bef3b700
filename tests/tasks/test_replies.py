import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.data.escaping import as_text
from ragen_tasks.episode.formats.parsing import parse_reply

FRAGMENTS = st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "<|im_end|>", "[INST]", *"<>|[ a\n\ud800"])
TEXTS = st.lists(FRAGMENTS, max_size=12).map("".join)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>a</think><answer>Up</answer>", "Up"),
        ("<answer>\n Up \n</answer>", "Up"),
        ("prefilled reasoning</think>\n<answer>Up</answer>", "Up"),
        ("Sure! <think>a</think> So: <answer>Up</answer> <answer>Down</answer>", "Up"),
        ("<think><answer>Down</answer></think><answer>Up</answer>", "Up"),
        ("maybe <answer>Down</answer></think><answer>Up</answer>", "Up"),
        ("<answer>Up</answer><think>was that right?</think>", "Up"),
        ("I use <answer> tags: <answer>Up</answer>", "Up"),
        ("<think>maybe <answer>Up</answer>", None),
        ("<think>a</think><think><answer>Up</answer>", None),
        ("<think><answer>Up</answer></think>", None),
        ("<answer>Up", None),
        ("<ANSWER>Up</ANSWER>", None),
        ("Up", None),
        ("", None),
    ],
)
def test_the_answer_of_a_reply(reply, answer):
    block = parse_reply(reply, ["answer"]).block
    assert (block and block.body) == answer


@given(TEXTS)
def test_cutting_a_reply_after_its_action_keeps_the_action(reply):
    if block := parse_reply(reply, ["answer"]).block:
        assert reply[block.start : block.end].startswith("<answer>")
        assert parse_reply(reply[: block.end], ["answer"]).block == block


@given(TEXTS)
def test_escaped_text_holds_no_tag_or_marker(text):
    escaped = as_text(text)
    escaped.encode()
    assert not any(markup in escaped for markup in ("<think>", "</answer>", "<|im_end|>", "[INST]"))


def test_ordinary_text_is_left_alone():
    text = "If a < b and b > c [1], then x <= 3 & [NASA] → √."
    assert as_text(text) == text
