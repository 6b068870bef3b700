"""Short runs from a warm start."""

import os
import re
import subprocess
from statistics import fmean

import pytest

from support import BIN, ROOT
from support.verl_runs import main_ppo
from verl_ext.cli import main

pytestmark = pytest.mark.slow

TASK = str(ROOT / "benchmarks/learning/tasks/bandit.yaml")


def test_a_model_that_pulls_either_arm_learns_the_better_one(tmp_path):
    """With the sign of the advantages flipped, it learns the worse one."""
    warmup = "--mistakes 1 --steps 100 --batch-size 64 --width 32 --layers 1 --lr 1e-2"
    assert main(["warmup", TASK, "--out", str(tmp_path / "start"), *warmup.split()]) == 0
    run = main_ppo(
        tmp_path,
        *(f"ext.tasks=['{TASK}']", "ext.max_tokens=null", "actor_rollout_ref.model.path=start"),
        *("algorithm.adv_estimator=grpo", "actor_rollout_ref.actor.optim.lr=2e-3", "actor_rollout_ref.rollout.n=16"),
        *("trainer.total_training_steps=16", "trainer.val_before_train=false", "trainer.test_freq=-1"),
        recipe="starpo",
    )
    assert run.code == 0, run.output
    success = [step["ext/success_rate"] for step in run.steps.values()]
    assert success[0] < 0.65 and fmean(success[-3:]) > 0.8, success


def test_the_demo_runs_to_its_last_line_at_a_small_size(tmp_path):
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "WARMUP_STEPS": "40", "RL_STEPS": "1", "LIMIT": "3"}
    run = subprocess.run([ROOT / "examples/demo.sh", tmp_path], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.fullmatch(r"success_rate before [01]\.\d+ after [01]\.\d+", run.stdout.splitlines()[-1])
    assert run.stdout.count("of the episodes overflow") == 2
