"""What reaches an environment of a reply, and the model of an observation."""

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.data.escaping import without_markers
from ragen_tasks.episode import StopReason
from ragen_tasks.spec import build_spec


class Echo(gymnasium.Env):
    """Shows each action, and rewards it."""

    def reset(self, *, seed=None, options=None):
        return "Ready.", {}

    def step(self, action):
        return action, 1.0, False, False, {}


def play(*replies, **keys):
    task = build_spec({"task": "echo", "env_id": f"{__file__}:Echo", "instructions": "Speak.", **keys}, None).open()
    episode = task.start(task.instances("validation")[0])
    for reply in replies:
        episode.step(reply)
    episode.close()
    return episode


def test_a_single_action_in_free_text_keeps_its_bars():
    reply = "<answer>test -f x || touch x</answer>"
    assert play(reply).transcript.turns[0].actions == ["test -f x || touch x"]
    assert play(reply, max_actions_per_turn=2).transcript.turns[0].actions == ["test -f x", "touch x"]


def test_only_chat_markers_and_the_formats_own_tags_are_escaped():
    [turn] = play("<answer>vector<int> <b> <summary> <|im_end|> [INST] </s></answer>").transcript.turns
    assert "\nvector<int> <b> <summary> &lt;|im_end|> &#91;INST] &lt;/s>\n" in turn.observation
    assert "vector<int>" in turn.kept and "<|im_end|>" not in turn.kept
    [turn] = play("<answer>a <summary></answer>", memory="stack").transcript.turns
    assert "\na &lt;summary>\n" in turn.observation


@given(st.lists(st.sampled_from(["<", ">", "|", "im_end", "<|im_end|>", "[", "]", "INST", "[INST]", "<plan>", "/"])))
def test_no_marker_survives_escaping_however_it_is_nested(pieces):
    escaped = without_markers("".join(pieces), tags=["plan"])
    assert not any(marker in escaped for marker in ("<|im_end|>", "[INST]", "[/INST]", "<plan>"))


@pytest.mark.parametrize(
    ("reply", "actions"),
    [
        (" ls <dir> || true\n", ["ls <dir> || true"]),
        ("<think>rm?</think>\nls", ["ls"]),
        ("rm?</think>ls", ["ls"]),
        ("<think>rm", []),
        (" ", []),
    ],
)
def test_under_raw_the_reply_after_any_reasoning_is_the_action(reply, actions):
    episode = play(reply, format="raw")
    [turn] = episode.transcript.turns
    assert (turn.actions, turn.well_formed) == (actions, bool(actions))
    assert "<answer>" not in episode.transcript.prompt + turn.observation


def test_an_episode_that_overflows_is_no_success_whatever_it_had_earned():
    episode = play("<answer>go</answer>", success="reward > 0")
    assert episode.transcript.success
    episode.end(StopReason.CONTEXT_OVERFLOW)
    assert (episode.transcript.success, episode.transcript.score) == (False, 1)
