"""A recipe gives defaults under the user's YAML files, and `doctor` reads those as `main_ppo` does."""

import os
from unittest.mock import patch

import pytest
import yaml
from hydra import compose, initialize_config_dir

from ragen_tasks.errors import InputError
from support.verl_runs import compose_config
from verl_ext.cli import main
from verl_ext.config import hardware
from verl_ext.config.view import RunConfig
from verl_ext.trainer.launch import machines
from verl_ext.trainer.launch.machines import is_trial, settle_hardware

VERL = {"hydra": {"searchpath": ["pkg://verl.trainer.config"]}, "defaults": ["ppo_trainer", "_self_"]}


@pytest.fixture(autouse=True)
def write(monkeypatch, tmp_path):
    """Writes a YAML to the current folder, on a machine with no GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hardware, "local_gpus", lambda: 0)
    monkeypatch.setattr(hardware, "nvidia_device_files", lambda: False)
    with patch.dict(os.environ, RAY_TMPDIR=str(tmp_path), RAY_ADDRESS=""):
        yield lambda name, keys: (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(keys))


def composed(*overrides):
    with initialize_config_dir(os.path.realpath("."), version_base=None):
        return RunConfig(compose("mine", list(overrides), return_hydra_config=True))


def test_the_command_outranks_the_users_files_and_those_the_recipe(write):
    rollout = {"name": "sglang", "tensor_model_parallel_size": 2, "dtype": "float16", "n": 1}  # 2 and 1 are verl's
    write("site", {"actor_rollout_ref": {"rollout": rollout}, "ext": {"max_turns": 7}, "data": {"seed": None}})
    own = {
        "actor_rollout_ref": {"model": {"path": "mine"}},
        "data": {"train_files": ["a.jsonl"], "train_batch_size": 6},
        "trainer": {"total_training_steps": "${oc.decode:'9'}", "default_local_dir": "${hydra:runtime.cwd}/run"},
    }
    write("mine", VERL | own | {"defaults": ["ppo_trainer", "site", "_self_"]})
    config = composed("+ext=agentic_rag", "data.train_batch_size=12", "algorithm.adv_estimator=gae")
    assert not is_trial(config)
    with patch.object(machines, "find_spec", lambda name: object()):
        settle_hardware(config)
    assert {key: config.rollout[key] for key in rollout} == rollout
    assert (config.model.path, config.data.train_files, config.data.seed) == ("mine", ["a.jsonl"], None)
    assert (config.batch_size, config.trainer.total_training_steps) == (12, 9)
    assert config.trainer.default_local_dir == os.path.realpath("run")
    [spec] = config.ext.specs()
    assert (spec.max_turns, spec.max_tokens, config.actor.strategy) == (7, 48, "fsdp2")  # the last two are the recipe's
    assert "verl_ext" in config.raw.hydra.callbacks


def test_a_server_that_the_cpu_lacks_is_refused_and_not_replaced(write, monkeypatch):
    monkeypatch.setattr(machines, "find_spec", lambda name: None)
    write("mine", VERL | {"actor_rollout_ref": {"rollout": {"name": "vllm"}}})
    with pytest.raises(InputError, match="name=vllm, which is not installed"):
        settle_hardware(composed("+ext=starpo"))


def test_verls_own_values_for_saving_and_the_trainer_are_served(write):
    write("mine", VERL | {"trainer": {"save_freq": -1, "v1": {"trainer_mode": "sync"}}})
    settle_hardware(config := composed("+ext=pop_mask"))
    assert (config.trainer.save_freq, config.trainer.v1.trainer_mode) == (-1, "verl_ext")


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("agentic_rag", [], (6, 48)),
        ("search_r1", [], (6, 48)),
        ("agentic_rag", ["ext.max_turns=2"], (2, 48)),
        ("agentic_rag", ["ext.tasks=[longer.yaml]"], (6, 99)),
        ("starpo", ["ext.tasks=[longer.yaml]"], (6, 99)),
    ],
)
def test_a_recipes_sizes_give_way_to_the_users_task(write, recipe, overrides, expected):
    write("task", {"task": "own", "extends": "agentic_rag_mini", "max_turns": 6})
    write("longer", {"task": "longer", "extends": "task.yaml", "max_tokens": 99})
    [spec] = RunConfig(compose_config(f"+ext={recipe}", "ext.tasks=[task.yaml]", *overrides)).ext.specs()
    assert (spec.max_turns, spec.max_tokens) == expected


@pytest.mark.parametrize(
    "change",
    ["", "ext.device=cuda", "actor_rollout_ref.model.path=mine", "ext.tasks=[agentic_rag_nq]", "ext.env.top_k=1"],
)
def test_only_the_bare_trial_shows_its_model_an_example(change):
    [spec] = RunConfig(compose_config("+ext=agentic_rag", "ext.device=cpu", *change.split())).ext.specs()
    assert spec.num_fewshot == (not change)


@pytest.mark.parametrize("flag", ["--config-path", "--config-dir"])
def test_the_doctor_reads_the_users_config_and_lists_every_fault(write, tmp_path, capsys, flag):
    actor = {"ulysses_sequence_parallel_size": 2, "grad_clip": 0.5, "loss_agg_mode": "mean"}
    own = {
        "actor_rollout_ref": {"actor": actor, "model": {"path": str(tmp_path / "absent")}},
        "algorithm": {"adv_estimator": "grop"},
        "data": {"train_files": "absent.parquet"},
        "trainer": {"v1": {"trainer_mode": "separate_async"}},
    }
    write("mine", VERL | own)
    assert main(["doctor", flag, str(tmp_path), "--config-name", "mine", "+ext=pop_mask"]) == 2
    said = capsys.readouterr().err
    faults = ["a mini-batch at a time", "sequence parallelism", "clip_grad", "Did you mean 'grpo'?", "loss_agg_mode"]
    for fault in (*faults, f"cannot open {tmp_path}/absent", "absent.parquet: there is no such file"):
        assert fault in said


def test_the_doctor_accepts_what_is_harmless_under_a_recipe_that_the_yaml_names(write, tmp_path, capsys, tiny_agent):
    own = {
        "defaults": ["ppo_trainer", {"ext": "starpo"}, "_self_"],
        "ext": {"device": "cuda", "tasks": ["ragen_bandit"]},
        "actor_rollout_ref": {"model": {"path": str(tiny_agent), "lora_rank": 8}},
        "trainer": {"resume_from_path": "global_step_1"},
    }
    write("mine", VERL | own)
    assert main(["doctor", "-cp", str(tmp_path), "-cn", "mine"]) == 0
    said = capsys.readouterr().out
    assert "trainer.resume_from_path has no effect" in said and "vllm rollouts" in said and "No +ext=" not in said


def test_under_another_engine_the_doctor_names_that_and_not_its_consequences(capsys):
    assert main(["doctor", "+ext=starpo", "model_engine=megatron"]) == 2
    said = capsys.readouterr().err
    assert "model_engine=megatron is not supported" in said and "Error" not in said


def test_the_doctor_names_a_config_that_it_cannot_find(capsys):
    assert main(["doctor", "--config-name", "absent"]) == 2
    assert "Cannot find primary config 'absent'" in capsys.readouterr().err
