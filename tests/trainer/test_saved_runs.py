"""Runs of earlier releases go on, from their commands and from the configs that Hydra saved.

Each folder in saved/ was written by its release's launch and identity code, with no weights. Only the path of the
interpreter is changed.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.utils import get_class

from ragen_tasks.errors import InputError
from support.verl_runs import compose_config
from verl_ext.config.view import RunConfig
from verl_ext.trainer.dataset import TaskDataset
from verl_ext.trainer.launch import Launch
from verl_ext.trainer.launch.machines import settle_hardware
from verl_ext.trainer.launch.resuming import settle_steps

SAVED = Path(__file__).with_name("saved")
RUNS = sorted(path.name for path in SAVED.iterdir())


@pytest.fixture
def folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAVED / name, tmp_path / "run/global_step_2")
    return shutil.copytree(SAVED / name, tmp_path / ".hydra")


def from_command(folder, *more):
    return RunConfig(compose_config(*yaml.safe_load((folder / "overrides.yaml").read_text()), *more))


def from_config(folder, *more):
    with initialize_config_dir(str(folder), version_base=None):
        return RunConfig(compose("config", list(more), return_hydra_config=True))


def resumed(config):
    settle_hardware(config)
    return "\n".join(settle_steps(config, TaskDataset(config.data.train_files, config.data)))


@pytest.mark.parametrize("start", [from_command, from_config])
@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_with_the_settings_that_it_had(name, folder, start):
    prompts = ["++ext.prompt_version=1"] if name == "0.2.0_mix" else []
    if prompts:
        with pytest.raises(InputError, match=r"ext\.prompt_version of ragen_sokoban 1, not 2"):
            resumed(start(folder))
    said = resumed(config := start(folder, *prompts))
    assert "resuming from" in said and "1 step," in said and "that checkpoint had" not in said
    spec = config.ext.specs()[0]
    expected = {"baseline": ("full", "stretch", "f1"), "mix": ("stack", "one", "f1"), "paper": ("stack", "paper", "em")}
    assert (spec.memory, spec.pop_rule, spec.outcome) == expected[name.partition("_")[2]]
    assert config.ray_init.runtime_env.py_executable.endswith(" -m verl_ext.cpu.forking verl")


@pytest.mark.parametrize("name", RUNS[:1])
def test_a_saved_config_is_launched_as_a_recipe_is(folder):
    assert get_class(from_config(folder).raw.hydra.callbacks.verl_ext._target_) is Launch
    (folder / "config.yaml").write_text("trainer: {}")  # another program's
    with initialize_config_dir(str(folder), version_base=None):
        assert compose("config", return_hydra_config=True).hydra.callbacks == {}


@pytest.mark.parametrize("name", ["0.2.0_paper"])
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("ext.rewards.judge_model=small", "ext.rewards.judge.model big, not small"),
        ("ext.rewards.judge=lexical", "ext.rewards.judge.model big, not null"),
        ("ext.outcome=f1", "ext.outcome of agentic_rag_mini_paper em, not f1"),
    ],
)
def test_an_ablation_is_still_told_from_it(folder, override, named):
    with pytest.raises(InputError, match=named):
        resumed(from_command(folder, override))


@pytest.mark.parametrize("name", ["0.2.0_paper"])
def test_a_key_that_it_did_not_know_counts_only_away_from_its_default(folder):
    path = Path("run/global_step_2/verl_ext.json")
    state = json.loads(path.read_text())
    del state["run"]["settings"]["ext.max_tool_chars of agentic_rag_mini_paper"]
    path.write_text(json.dumps(state))
    assert "resuming from" in resumed(from_command(folder))
    with pytest.raises(InputError, match="max_tool_chars of agentic_rag_mini_paper null, not 999"):
        resumed(from_command(folder, "ext.max_tool_chars=999"))
