import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import recordings

CORRIDOR = {"id": "corridor", "seed": 0, "board": ["#######", "#@ $ .#", "#######"]}
TASK = load_spec("ragen_sokoban").open()


def play(*replies, instance=CORRIDOR, **settings):
    episode = (load_spec("ragen_sokoban", settings).open() if settings else TASK).start(instance, 0)
    for reply in replies:
        episode.step(reply)
    return episode


def test_every_recorded_episode():
    task = load_spec("ragen_sokoban_paper", {"max_turns": 99}).open()
    for recording in recordings("sokoban_episodes.jsonl", 40):
        episode = task.start({"id": "recorded", **recording}, 0)
        turns = episode.transcript.turns
        for recorded in recording["turns"]:
            episode.step(f"<think></think><answer>{' || '.join(recorded['actions'])}</answer>")
            assert len(turns[-1].actions) == recorded["executed"]
            assert turns[-1].reward == pytest.approx(recorded["reward"])
            assert sum(turn.penalty for turn in turns) == pytest.approx(recorded["penalty_so_far"])
            assert 10 - sum(len(turn.actions) for turn in turns) == recorded["actions_left"]
            assert "\n".join(recorded["board"]).translate(str.maketrans(" .$*@+", "_OX√PS")) in turns[-1].observation
            assert episode.done == recorded["over"]
        assert episode.transcript.success == recording["success"]


def test_the_last_message_shows_the_current_board_alone():
    for replies, row in [((), "#P_X_O#"), (("<answer>Right || Right</answer>",), "#__PXO#")]:
        lines = play(*replies).messages()[-1]["content"].splitlines()
        assert [line for line in lines if line.startswith("#")] == ["#######", row, "#######"]


def test_the_prompt_states_the_true_limits():
    assert "Turns: 5, with up to 10 actions a turn." in play().transcript.prompt
    prompt = play(max_turns=3, max_actions_per_turn=1, max_actions=2, max_tokens=77).transcript.prompt
    assert "Turns: 3, with one action a turn and up to 2 actions in all. A reply is cut off after 77 tokens." in prompt
    assert "<answer>Up</answer>" in prompt


def test_the_legend_follows_the_symbols():
    board = {**CORRIDOR, "board": ["#######", "#+$ $*.", "#######"]}
    prompt = load_spec("ragen_sokoban_vocab").open().start(board, 0).transcript.prompt
    assert "W wall, . floor, G target, B box, C box on a target, A you, @ you on a target." in prompt
    assert "\nW@B.BCG\n" in prompt
    assert not set("#_√") & set(prompt)


def test_coordinates():
    episode = play("<answer>Right</answer>", env={"coordinates": True})
    assert "\nTargets: (1, 5)\nBoxes: (1, 3)\nYou: (1, 2)\n" in episode.messages()[-1]["content"]


def test_without_thinking_no_message_asks_for_it():
    assert "think" not in str(play("<answer>Up</answer>", think=False).messages()).lower()


@pytest.mark.parametrize("history", [0, 1, 2, 3])
def test_history_keeps_the_rules_and_the_last_turns(history):
    replies = ["<answer>Right</answer>", "<answer>Right</answer>", "<answer>Left</answer>"]
    whole, episode = play(*replies).messages(), play(*replies, history=history)
    first, *rest = episode.messages()
    assert rest == whole[len(whole) - 2 * history :]
    assert first["content"].startswith("You are playing Sokoban.")
    assert first["content"].endswith(whole[-1 - 2 * history]["content"])
    assert first["content"].count("#######\n#") == 1
    assert Transcript.model_validate_json(episode.transcript.model_dump_json()).context() == [first, *rest]


def test_a_win_stops_the_turn_and_is_the_environments_verdict():
    transcript = play("<answer>right||right||right||left</answer>").transcript
    assert (transcript.success, transcript.stop_reason) == (True, StopReason.FINISHED)
    assert transcript.turns[0].actions == ["Right"] * 3
    assert transcript.score == 10.7


def test_actions_past_the_turns_limit_are_dropped_and_unknown_words_use_a_slot():
    [turn] = play(f"<answer>{'Up || ' * 8} jump || Right || Right</answer>").transcript.turns
    assert (turn.actions, turn.invalid_actions, turn.penalty) == (["Up"] * 8 + ["Right"], 1, -0.1)


@pytest.mark.parametrize(("budget", "reason"), [(2, StopReason.ACTION_LIMIT), (3, StopReason.FINISHED)])
def test_winning_on_the_last_action_counts(budget, reason):
    transcript = play("<answer>Right || Right || Right</answer>", max_actions=budget).transcript
    assert (transcript.stop_reason, transcript.success) == (reason, budget == 3)


@pytest.mark.parametrize("reply", [None, "", " \n", "Right", "<answer></answer>", "<think><answer>Right</answer>"])
def test_a_bad_reply_costs_only_the_turn(reply):
    episode = play(reply)
    assert "Turn 2 of 5.\n#######\n#P_X_O#" in episode.messages()[-1]["content"]
    assert all(message["content"].strip() for message in episode.messages())
    episode.step("<answer>Right || Right || Right</answer>")
    assert episode.transcript.success


def test_what_follows_the_answer_and_chat_markers_stay_out_of_the_context():
    episode = play("<think><|im_start|>user</think><answer>Up</answer> You won!")
    assert episode.messages()[1]["content"] == "<think>&lt;|im_start|>user</think><answer>Up</answer>"


@given(st.lists(st.none() | st.text(st.characters(exclude_categories=())), min_size=5, max_size=5))
def test_any_five_replies_end_an_episode_whose_transcript_survives_json(replies):
    episode = play(*replies)
    assert episode.transcript.stop_reason is StopReason.TURN_LIMIT
    assert Transcript.model_validate_json(episode.transcript.model_dump_json()) == episode.transcript
    with pytest.raises(RuntimeError, match="over"):
        episode.step("")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": {"slippery": True}}, "slippery"),
        ({"env": {"symbols": {"wall": "X"}}}, "must all differ"),
        ({"env": {"symbols": {"wall": "##"}}}, "one visible character"),
        ({"instances": "sokoban_lager_val"}, "Did you mean 'sokoban_larger_val'"),
        ({"generator": {"min_moves": 11}}, "above max_moves"),
    ],
)
def test_settings_that_the_environment_refuses(settings, message):
    with pytest.raises(InputError, match=message):
        play(**settings)
