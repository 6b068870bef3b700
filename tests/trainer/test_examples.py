"""The scripts of examples/train, as far as they go without GPUs: up to the point where Ray would start."""

import os
import subprocess
import zlib
from operator import attrgetter
from unittest.mock import patch

import pytest
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from ragen_tasks.data.questions import hub
from support import ROOT, write_rows
from support.chat_server import serve
from support.search import retrieval_server
from support.verl_runs import compose_config
from verl_ext.config import hardware
from verl_ext.config.view import RunConfig
from verl_ext.trainer.launch import machines
from verl_ext.trainer.launch.checks import check_run

EXAMPLES = ROOT / "examples/train"

STARPO = {
    "algorithm.adv_estimator": "gae",
    "data.train_batch_size": 8,
    "actor_rollout_ref.rollout.n": 16,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
    "actor_rollout_ref.actor.clip_ratio_high": 0.28,
    "ext.rejection.keep": 0.25,
}
AGENTIC_RAG = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 16,
    "actor_rollout_ref.rollout.n": 4,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 10,
    "actor_rollout_ref.actor.kl_loss_coef": 0.04,
}
FILLING_16_RANKS = {"actor_rollout_ref.actor.ppo_mini_batch_size": 12}
#: For each script: the model's size, the ranks, the steps, and more of what docs/reference/gpu.md says of it.
DOCUMENTED = {
    "starpo_0.5b_1gpu.sh": ("0.5B", 1, 200, STARPO),
    "starpo_3b_8gpus.sh": ("3B", 8, 100, STARPO),
    "agentic_rag_3b_8gpus.sh": ("3B", 8, 300, AGENTIC_RAG),
    "search_r1_3b_8gpus.sh": ("3B", 8, 1005, {"data.train_batch_size": 512, "actor_rollout_ref.rollout.n": 5}),
    "agentic_rag_7b_cluster.sh": ("7B", 16, 300, AGENTIC_RAG | FILLING_16_RANKS),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight pretended GPUs, a retriever, a judge, and a `python` that only tells how it was called."""
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\0" "$RAY_ADDRESS" "$@"\n')
    (tmp_path / "python").chmod(0o755)

    def download(name):
        file = zlib.crc32(str(name).encode())
        questions = [{"question": f"Who is {i} of {file}?", "answer": "Bo"} for i in range(600)]
        return write_rows(tmp_path / f"{file}.jsonl", questions)

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hardware, "local_gpus", lambda: 8)
    monkeypatch.setattr(machines, "find_spec", lambda name: object())
    with retrieval_server() as retriever, serve(lambda body: "Score: 1") as judge:
        variables = {"RETRIEVER": retriever.url, "JUDGE": judge.url, "JUDGE_MODEL": "a/b", "CHECKPOINTS": "/a b"}
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        with patch.dict(os.environ, variables, PATH=path, RAY_TMPDIR=str(tmp_path), RAY_ADDRESS=""):
            yield


def config_of(script, *overrides):
    called = subprocess.run([EXAMPLES / script, *overrides], capture_output=True, text=True, check=True).stdout
    os.environ["RAY_ADDRESS"], *arguments = called.split("\0")[:-1]
    assert arguments[:2] == ["-m", "verl.trainer.main_ppo"]
    return compose_config(*arguments[2:])


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("*.sh")))
def test_an_example_is_as_documented_and_passes_verls_checks_and_ours(machine, tiny_agent, script):
    size, ranks, steps, settings = DOCUMENTED[script]
    assert config_of(script).actor_rollout_ref.model.path == f"Qwen/Qwen2.5-{size}-Instruct"

    config = config_of(
        script,
        f"actor_rollout_ref.model.path={tiny_agent}",
        "trainer.total_epochs=1005",  # the stand-ins for the data sets are small
        "+actor_rollout_ref.model.override_config.max_position_embeddings=32768",  # as Qwen2.5 has
    )
    assert f"training on {ranks} GPU(s)" in machines.settle_hardware(RunConfig(config))
    assert "WARNING" not in "".join(check_run(RunConfig(config)))
    assert config.trainer.total_training_steps == steps
    assert {key: attrgetter(key)(config) for key in settings} == settings

    validate_config(config, need_reference_policy(config), need_critic(config))
    parts = config.actor_rollout_ref
    assert omega_conf_to_dataclass(parts.rollout).name == "vllm"
    assert omega_conf_to_dataclass(parts.model).local_path == str(tiny_agent)
    for trained in (parts.actor, config.critic):
        assert omega_conf_to_dataclass(trained).engine.strategy == "fsdp2"
        assert trained.ppo_mini_batch_size * parts.rollout.n % ranks == 0  # verl asserts this only at the first update


@pytest.mark.parametrize("variable", ["RETRIEVER", "JUDGE", "JUDGE_MODEL", "CHECKPOINTS"])
def test_an_example_names_what_it_lacks(machine, variable):
    del os.environ[variable]
    with pytest.raises(subprocess.CalledProcessError) as error:
        config_of("agentic_rag_7b_cluster.sh")
    assert f"{variable}: set it to" in error.value.stderr


def test_the_run_for_a_cpu_passes_our_checks_and_is_no_trial(machine, tiny_agent):
    overrides = "ext.device=cpu", f"actor_rollout_ref.model.path={tiny_agent}"
    config = RunConfig(config_of(EXAMPLES.parent / "reading/train.sh", *overrides))
    assert not machines.is_trial(config) and "the CPU" in machines.settle_hardware(config)
    assert "512 training instances; 64 for validation." in list(check_run(config))
