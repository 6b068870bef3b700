"""Every environment and every game gets these by being registered or shipped."""

import pickle

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from ragen_tasks.conformance import check_task
from ragen_tasks.spec import load_spec, shipped_groups, shipped_tasks
from support import ROOT

GAMES = [name for name in shipped_tasks() if load_spec(name).kind in ("bandit", "frozenlake", "sokoban")]


@pytest.mark.parametrize("task", [*GAMES, "agentic_rag_mini", *sorted(ROOT.glob("examples/tasks/*.yaml"))], ids=str)
def test_tasks_conform(task):
    assert [finding for finding in check_task(load_spec(task)) if finding.fault] == []


@pytest.mark.parametrize("name", GAMES)
def test_games_have_256_instances_and_a_paper_form_with_the_papers_limits(name):
    spec = load_spec(name)
    assert len(spec.open().instances("validation")) == 256
    if "_paper" in name and spec.kind != "bandit":
        assert (spec.max_turns, spec.max_actions_per_turn, spec.max_actions) == (5, 5, 10)
    if name.endswith("_long"):
        assert spec.max_context_tokens > spec.max_turns * (spec.max_tokens + 500) > spec.max_turns * 8192


def test_groups_name_shipped_tasks():
    assert {member for members in shipped_groups().values() for member in members} <= set(shipped_tasks())


@pytest.mark.parametrize("name", ["Bandit", "FrozenLake", "Sokoban"])
def test_gymnasium_conformance_and_pickling(name):
    env = gymnasium.make(f"ragen/{name}-v0").unwrapped
    check_env(env)
    action = env.action_space.sample()
    assert pickle.loads(pickle.dumps(env)).step(action) == env.step(action)
