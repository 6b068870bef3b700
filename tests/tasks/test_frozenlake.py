from itertools import pairwise

import gymnasium
import pytest

from ragen_tasks.envs.games.grids import shipped_instances
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import recordings, reference_rows

FIELD = ["F" * 23] * 11 + ["F" * 11 + "S" + "F" * 11] + ["F" * 23] * 10 + ["G" + "F" * 22]  # ten moves reach no edge


@pytest.mark.parametrize("name", ["frozenlake_traces", "frozenlake_slippery_traces"])
def test_every_recorded_trace(name):
    for trace in recordings(f"{name}.jsonl", 60):
        env = gymnasium.make("ragen/FrozenLake-v0", slippery="slippery" in name)
        assert env.reset(seed=trace["seed"], options={"instance": trace})[0].split() == trace["board"]
        for step in trace["steps"]:
            info = {"success": step["success"], "effective": step["effective"]}
            assert env.step(step["action"]) == ("\n".join(step["board"]), step["reward"], step["done"], False, info)


def slips(task, seed, rollout):
    """What becomes of ten times Down: -1 for Left, 0 for Down and 1 for Right."""
    episode = task.start({"id": "field", "seed": seed, "map": FIELD}, rollout)
    columns = [11]
    for _ in range(10):
        episode.step("<answer>Down</answer>")
        columns += [row.index("P") for row in episode.transcript.turns[-1].observation.split() if "_P_" in row]
    return [after - before for before, after in pairwise(columns)]


@pytest.mark.parametrize(
    ("task", "file"), [("ragen_frozenlake", "frozenlake_val"), ("ragen_frozenlake_ragen2", "frozenlake_val_2026")]
)
def test_maps_are_the_references_and_rollout_zero_alone_has_its_slips(task, file):
    rows, spec = reference_rows(f"ragen/{file}.jsonl"), load_spec(task, {"max_turns": 10})
    assert list(shipped_instances(spec.instances)) == [{"seed": row["seed"], "map": row["map"]} for row in rows]
    task = spec.open()
    assert [slips(task, row["seed"], 0) for row in rows[:64]] == [row["slips"] for row in rows[:64]]
    assert len({tuple(slips(task, 123, rollout)) for rollout in range(8)}) > 5


def test_the_prompt_says_how_the_ice_behaves_and_where_things_are():
    def prompt(name):
        return load_spec(name).open().start({"id": "a", "seed": 0, "map": ["SH", "FG"]}, 0).transcript.prompt

    assert "33% of moves go as you intend" in prompt("ragen_frozenlake")
    assert "you always move as you intend" in prompt("ragen_frozenlake_noslip")
    assert "80% of moves" in prompt("ragen_frozenlake_ragen2")
    assert "\nGoal: (1, 1)\nHoles: (0, 1)\nYou: (0, 0)\n" in prompt("ragen_frozenlake_ragen2")


@pytest.mark.parametrize("rows", [[], "SG", ["SG", "F"], ["SF"], ["SSG"], ["SGx"], ["SG" + "F" * 99]])
def test_bad_maps_are_refused(rows):
    with pytest.raises(InputError, match="A FrozenLake map"):
        gymnasium.make("ragen/FrozenLake-v0").reset(options={"instance": {"map": rows}})
