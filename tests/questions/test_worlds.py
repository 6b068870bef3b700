import subprocess
import sys

from ragen_tasks.envs.qa.worlds import make_world
from ragen_tasks.spec import load_spec


def worlds(split, **env):
    return load_spec("agentic_rag_mini", {"env": {"train_size": 256, **env}}).open().instances(split)


def test_a_world_is_the_same_in_another_process():
    code = "from ragen_tasks.envs.qa.worlds import make_world; print(make_world('s', 4, 4, 0.5))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{make_world('s', 4, 4, 0.5)}\n"


def test_splits_and_seeds_share_no_question():
    sets = [worlds("train"), worlds("validation"), worlds("validation", seed=1)]
    assert len({(world["question"], *world["answers"]) for group in sets for world in group}) == 3 * 256


def test_only_the_last_hop_leads_to_the_answer():
    validation = worlds("validation")
    assert [len(world["path"]) for world in validation] == [1, 2, 3, 4] * 64
    for world in validation:
        [answer], last = world["answers"], world["path"][-1]
        assert answer not in world["question"]
        assert {title for title, text in world["passages"] if answer in text} <= {last["subject"], answer}
        assert len(world["passages"]) == sum(7 if hop["dead_end"] else 5 for hop in world["path"])
