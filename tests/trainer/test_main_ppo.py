"""Whole runs of the stock `main_ppo`. Between them they exercise every private name of verl's that we use."""

import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from support import ROOT, write_rows
from support.verl_runs import main_ppo

pytestmark = pytest.mark.slow

WITH_FAULTS = (
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES='verl_ext.trainer.plugin,support.faults'"
)


@pytest.fixture(scope="module")
def tiny_run(tiny_agent):
    return [
        f"actor_rollout_ref.model.path={tiny_agent}",
        "actor_rollout_ref.actor.optim.lr=5e-4",
        "actor_rollout_ref.actor.optim.weight_decay=0",
        "actor_rollout_ref.rollout.n=8",
        "data.train_batch_size=4",
        "trainer.total_training_steps=2",
        "ext.max_turns=5",
        "ext.env.top_k=1",
    ]


@pytest.fixture(scope="module")
def grpo(tiny_run, tmp_path_factory):
    """On yes-or-no questions, where guessing spreads the rewards."""
    folder = tmp_path_factory.mktemp("grpo")
    write_rows(folder / "questions.jsonl", [{"question": f"What is {i}?", "answer": "yes"} for i in range(20)])
    write_rows(folder / "corpus.jsonl", [{"title": "Bo", "text": f"The {x} of Bo is Ki."} for x in ("mentor", "seat")])
    run = main_ppo(
        folder,
        *tiny_run,
        "data.train_files=questions.jsonl",
        "ext.env.corpus=corpus.jsonl",
        "actor_rollout_ref.rollout.temperature=0.8",
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "trainer.save_freq=2",
        "actor_rollout_ref.actor.checkpoint.save_contents=[model,hf_model]",
    )
    assert run.code == 0, run.output
    return run


def test_grpo_searches_and_pops_and_the_trainer_agrees_with_the_sampler(grpo):
    for step in (grpo.steps[1], grpo.steps[2]):  # the second also shows that the server got the new weights
        assert all(step[f"ext/{name}_per_episode"] > 0 for name in ("searches", "summaries", "backtracks", "pops"))
        assert step["ext/logprob_gap_mean_after_pop"] <= step["ext/logprob_gap_max"] < 1e-3
        assert step["ext/failed_episodes"] == 0


def test_the_reference_and_the_update_use_the_same_mask(grpo):
    assert grpo.steps[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-7)
    assert grpo.steps[1]["actor/ppo_kl"] == pytest.approx(0, abs=1e-6)
    assert grpo.steps[2]["actor/kl_loss"] > 1e-5


def test_rewards_change_the_weights_and_the_checkpoint_is_a_stock_model(grpo, tiny_agent):
    assert 0 < grpo.steps[1]["ext/success_rate"] == grpo.steps[1]["critic/score/mean"] < 1
    [saved] = grpo.folder.glob("checkpoints/*/*/global_step_2/actor/huggingface")
    before, after = load_file(tiny_agent / "model.safetensors"), load_file(saved / "model.safetensors")
    assert all((after[name] - before[name]).abs().max() > 1e-4 for name in before)
    assert "pop_mask" not in json.dumps(json.loads((saved / "config.json").read_text()))


def test_the_run_says_what_it_chose_and_validates(grpo):
    assert "verl_ext: training on the CPU (ext.device=cpu)" in grpo.output
    assert "18 training instances; 2 for validation, held out of data.train_files" in grpo.output
    assert "val-aux/agentic_rag_mini/success_rate/mean@1" in grpo.steps[2]


def test_without_the_mask_the_gap_opens_after_the_first_pop(tiny_run, tmp_path):
    run = main_ppo(tmp_path, *tiny_run, "ext.pop_mask=off", "trainer.total_training_steps=1", "ext.env.train_size=8")
    assert run.code == 0, run.output
    assert run.steps[1]["ext/logprob_gap_max"] > 0.05
    assert run.steps[1]["ext/logprob_gap_mean_after_pop"] > 0.01


def test_ppo_leaves_out_a_few_failed_episodes_and_stops_at_many(tiny_run, tmp_path):
    ppo = ["algorithm.adv_estimator=gae", "ext.env.train_size=8", "ext.max_failed_share=0.2"]
    run = main_ppo(tmp_path, *tiny_run, *ppo, WITH_FAULTS, FAIL_EPISODES="1:0|2:[0-3]")
    assert 1 in run.steps, run.output
    step = run.steps[1]  # it trains on 28 episodes and 4 padding rows
    assert (step["ext/failed_episodes"], step["ext/logprob_gap_max"] < 1e-3) == (4, True)
    assert step["critic/grad_norm"] > 0
    assert run.code != 0 and 2 not in run.steps
    assert "16 of 32 train episodes failed, most often with: ConnectionError: the retriever is down" in run.output


def test_a_misspelt_setting_stops_the_run_before_ray_starts(tmp_path):
    run = main_ppo(tmp_path, "+ext.env.corpos=x")
    assert run.code != 0
    assert "unknown key 'corpos'. Did you mean 'corpus'?" in run.output
    assert "ray init" not in run.output


def test_under_local_ray_no_cloud_metadata_is_asked_for():
    code = (
        "import os, ray._common.usage.usage_lib as usage\n"
        "usage.get_cloud_from_metadata_requests = lambda: os._exit(3)\n"
        "usage.get_cluster_config_to_report(os.path.expanduser('~/ray_bootstrap_config.yaml'))"
    )
    assert subprocess.run([ROOT / "scripts/local-ray", sys.executable, "-c", code]).returncode == 0
