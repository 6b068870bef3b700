"""The `ext.` keys follow from the declarations."""

import os
import shutil
import subprocess
import sys

import pytest

from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support import ROOT
from support.verl_runs import compose_config
from verl_ext.config.schema import ExtSettings, task_keys

PAPER = ["+ext=agentic_rag_paper", "ext.rewards.judge=rouge_l", "ext.tasks=[agentic_rag_nq]"]

WITH_A_NEW_KEY = """
from hydra import compose, initialize_config_module
from verl_ext.config.schema import ExtSettings

initialize_config_module("mine", version_base=None)
for given in ([], ["ext.patience=7"]):
    config = compose("config", ["+ext=starpo", "ext.device=cpu", *given])
    print(ExtSettings.of(config.ext).specs()[0].patience)
"""


def ext_of(*overrides):
    return ExtSettings.of(compose_config(*overrides, "ext.device=cpu").ext)


def test_a_key_added_to_the_spec_alone_needs_no_plus(tmp_path):
    """Under an empty config in the place of verl's, which is slow to import."""
    for folder in ("ragen_tasks", "task_configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    spec, line = tmp_path / "ragen_tasks/settings/spec.py", "    max_turns: "
    spec.write_text(spec.read_text().replace(line, f'    patience: int = key("New", default=3)\n{line}', 1))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()
    (tmp_path / "mine/config.yaml").write_text("{}")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    run = subprocess.run([sys.executable, "-c", WITH_A_NEW_KEY], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.stdout.split() == ["3", "7"], run.stderr


def test_the_keys_of_one_kind_need_no_plus_and_none_is_hidden_by_one_of_ours():
    [spec] = ext_of("+ext=starpo", "ext.tasks=[ragen_frozenlake]", "ext.env.slippery=false", "ext.train_size=9").specs()
    assert (spec.env.slippery, spec.train_size) == (False, 9)
    assert task_keys().keys().isdisjoint(ExtSettings.model_fields)


@pytest.mark.parametrize("name", ["rollouts", "temperature", "overrides"])
def test_a_key_of_evaluation_alone_is_refused(name):
    with pytest.raises(InputError, match=f"unknown key '{name}'"):
        ext_of("+ext=starpo", f"+ext.{name}=2")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", ("stack", "paper", "f1")),
        ("ext.outcome=em ext.pop_rule=one", ("stack", "one", "em")),
        ("ext.env.outcome=em ext.env.pop_rule=one", ("stack", "one", "em")),
        ("ext.env.outcome=em ext.outcome=contains", ("stack", "paper", "contains")),
        ("ext.env.memory_actions=false", ("full", "stretch", "f1")),
        ("ext.env.mode=plain_rag", ("full", "stretch", "f1")),
        ("ext.history=2", ("window", "stretch", "f1")),
    ],
)
def test_a_recipes_values_give_way_to_either_name(overrides, expected):
    [spec] = ext_of(*PAPER, *overrides.split()).specs()
    assert (spec.memory, spec.pop_rule, spec.outcome) == expected


def test_in_a_mix_the_former_keys_reach_only_the_question_tasks():
    former = ["ext.env.memory_actions=false", "ext.env.outcome=f1"]
    questions, game = ext_of("+ext=agentic_rag", "ext.tasks=[agentic_rag_mini,ragen_bandit]", *former).specs()
    assert (questions.memory, questions.outcome) == ("full", "f1")
    assert (game.memory, game.outcome) == (load_spec("ragen_bandit").memory, None)


def test_the_former_keys_of_the_judge_are_one_setting():
    url = "http://127.0.0.1:1/v1"
    former = [f"ext.rewards.judge={url}", "ext.rewards.judge_model=big", "ext.rewards.judge_timeout=5"]
    present = f"ext.rewards.judge={{url:'{url}',model:big,timeout:5,max_tokens:256}}"
    assert ext_of("+ext=agentic_rag", *former) == ext_of("+ext=agentic_rag", present)
    reranked = ext_of("+ext=agentic_rag", "ext.rewards.judge=cross_encoder", "ext.rewards.judge_model=mine")
    assert reranked.rewards.reranker == "mine"
