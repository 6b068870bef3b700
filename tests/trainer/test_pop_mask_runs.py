"""`+ext=pop_mask` in whole runs of `main_ppo`, on a stock verl recipe."""

import os
import sys

import pytest
import torch
from safetensors.torch import load_file

from support.own_loops import write_recipe
from support.verl_runs import MODULES, STOCK_ON_A_CPU, STOCK_VARIABLES, main_ppo, run_training

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mixed(tiny_agent, tmp_path_factory):
    if "POP_MASK_RUNS" not in os.environ:
        pytest.skip("opt-in, to keep CI short; set POP_MASK_RUNS=1")
    folder = tmp_path_factory.mktemp("pop_mask")
    run = main_ppo(
        folder,
        *write_recipe(folder, ["single_turn_agent", "tool_agent", "branching", "branching"]),
        f"actor_rollout_ref.model.path={tiny_agent}",
        *("actor_rollout_ref.rollout.n=4", "actor_rollout_ref.actor.ppo_mini_batch_size=3", "trainer.total_epochs=1"),
        *("ext.rejection.rule=spread", "ext.rejection.keep=0.75", "algorithm.filter_groups.enable=true"),
        f"{MODULES}='support.probes,support.own_loops'",
        recipe="pop_mask",
    )
    assert run.code == 0, run.output
    return run


def test_stock_loops_and_a_packing_one_train_together_with_rejection_and_no_gap(mixed):
    step = mixed.steps[1]
    assert step["ext/logprob_gap_mean_after_pop"] <= step["ext/logprob_gap_max"] < 1e-3
    assert (step["ext/kept_fraction"], step["ext/failed_episodes"], len(mixed.updates[0]["rows"])) == (0.75, 0, 12)
    assert step["actor/grad_norm"] > 0 and "ext/success_rate" not in step
    assert "agent loop: branching, single_turn_agent, tool_agent" in mixed.output


def test_the_reward_function_sees_no_prompt_inside_a_packed_sequence_and_validation_is_verls(mixed):
    assert 0 < mixed.steps[0]["val-core/mine/reward/mean@1"] < 1
    assert mixed.steps[0]["val-aux/mine/saw_a_prompt/mean@1"] <= 0.25  # tool_agent's row, as in stock verl


def test_a_stock_recipe_makes_the_same_first_update_with_and_without_it(tiny_agent, tmp_path):
    recipe = [
        *write_recipe(tmp_path, ["single_turn_agent", "tool_agent"]),
        f"actor_rollout_ref.model.path={tiny_agent}",
        *("actor_rollout_ref.rollout.n=8", "actor_rollout_ref.actor.ppo_mini_batch_size=4"),
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8",
        # Adam's first step keeps only the gradient's signs. This one is the gradient.
        *(
            f"actor_rollout_ref.actor.optim.{own}"
            for own in ("optimizer=SGD", "lr=1.0", "weight_decay=0", "clip_grad=99")
        ),
        *("trainer.total_epochs=1", "trainer.save_freq=1", "trainer.val_before_train=false"),
        "actor_rollout_ref.actor.checkpoint.save_contents=[model,hf_model]",
    ]
    extras = {
        "stock": [*STOCK_ON_A_CPU, f"+{MODULES}='verl_ext.trainer.plugin,support.own_loops'"],
        "ours": ["+ext=pop_mask", "ext.device=cpu", f"{MODULES}=support.own_loops"],
    }
    before, updates, steps = load_file(tiny_agent / "model.safetensors"), {}, {}
    for name, extra in extras.items():
        (folder := tmp_path / name).mkdir()
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *recipe, *extra]
        run = run_training(folder, command, **STOCK_VARIABLES)
        assert run.code == 0, run.output
        [saved] = folder.glob("checkpoints/*/*/global_step_1/actor/huggingface/model.safetensors")
        after = load_file(saved)
        updates[name], steps[name] = torch.cat([(after[key] - before[key]).flatten() for key in before]), run.steps[1]
    difference, size = (updates["ours"] - updates["stock"]), updates["stock"]
    print(f"largest difference {difference.abs().max():.2g}, in an update of up to {size.abs().max():.2g}")
    print(f"relative to the update's norm {difference.norm() / size.norm():.2g}")
    assert steps["stock"]["num_turns/max"] > 2 and "ext/kept_fraction" not in steps["stock"]  # tools were called
    assert size.abs().max() > 1e-2 and difference.abs().max() < 1e-4 and difference.norm() < 1e-4 * size.norm()
