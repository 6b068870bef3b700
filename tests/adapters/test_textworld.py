"""The TextWorld example, against the real library."""

from importlib.util import find_spec

import pytest

from ragen_tasks import load_task
from ragen_tasks.errors import InputError
from support import ROOT

COOKING = ROOT / "examples/tasks/textworld_cooking/cooking.yaml"
HAS_TEXTWORLD = bool(find_spec("textworld"))


@pytest.mark.skipif(HAS_TEXTWORLD, reason="TextWorld is installed")
def test_without_the_library_the_message_names_it():
    with pytest.raises(InputError, match=r"No module named 'textworld'\. Install it"):
        load_task(COOKING)


@pytest.mark.skipif(not HAS_TEXTWORLD, reason="pip install textworld")
def test_the_walkthrough_wins_in_over_50_turns_and_no_command_reaches_the_interpreter_itself(tmp_path):
    task = load_task(COOKING, env={"games": str(tmp_path)})
    with task.make_env() as env:
        walkthrough = env.unwrapped.reset(seed=0)[1]["walkthrough"]
    episode = task.start(task.instances("validation")[0])
    for command in ["save", "look then quit", "look. restart", *walkthrough]:
        if episode.asked:
            episode.step("<summary>Nothing.</summary>")
        episode.step(f"<answer>{command}</answer>")
    transcript = episode.transcript
    assert transcript.success and transcript.score == pytest.approx(1) and len(walkthrough) > 50
    assert [turn.invalid_actions for turn in transcript.turns[:4]] == [1, 1, 1, 0] and transcript.metrics["pops"] > 0
