import re

import gymnasium
import pytest

from ragen_tasks.envs.games.grids import shipped_instances
from ragen_tasks.errors import InputError
from support import recordings, reference_rows


def seen(xsb_rows):
    return "\n".join(xsb_rows).translate(str.maketrans(" .$*@+", "_OX√PS"))


def start(board):
    env = gymnasium.make("ragen/Sokoban-v0")
    return env, env.reset(options={"instance": {"board": board}})[0]


def test_every_recorded_trace():
    for trace in recordings("sokoban_traces.jsonl", 150):
        env, observation = start(trace["board"])
        assert observation == seen(trace["board"])
        for step in trace["steps"]:
            info = {"success": step["success"], "effective": step["effective"]}
            assert env.step(step["action"]) == (seen(step["board"]), step["reward"], step["done"], False, info)


@pytest.mark.parametrize("name", ["sokoban_val", "sokoban_larger_val", "sokoban_vocab_val"])
def test_shipped_boards_are_the_validation_boards(name):
    expected = [{"seed": row["seed"], "board": row["board"]} for row in reference_rows(f"ragen/{name}.jsonl")]
    assert list(shipped_instances(name)) == expected


def test_rewards_on_and_off_a_target():
    env, _ = start(["#######", "#@$.  #", "# $ . #", "#######"])
    steps = [env.step(action) for action in ("up", "RIGHT", " Right ")]
    assert [step[1] for step in steps] == [-0.1, 0.9, -1.1]
    assert steps[-1][0] == "#######\n#__SX_#\n#_X_O_#\n#######"


def test_two_boxes_and_the_edge_block_a_push():
    env, observation = start(["@$$.."])
    assert [env.step(action)[0] for action in ("Right", "Up", "Left")] == [observation] * 3


@pytest.mark.parametrize(
    ("board", "message"),
    [
        (["#@$.x#"], "row 1, column 5: 'x'"),
        (["# $.#"], "0 players"),
        (["@$$."], "2 boxes and 1 targets"),
        (["@*"], "not yet on one"),
        ("#@$.#", "a list of"),
        (["@$." + " " * 98], "up to 100 cells"),
    ],
)
def test_bad_boards_are_named(board, message):
    with pytest.raises(InputError, match=re.escape(message)):
        start(board)


def test_an_unknown_action_lists_the_known_ones():
    with pytest.raises(InputError, match="Up, Down, Left, Right"):
        start(["@$."])[0].step("Jump")
