"""Which settings need the old policy's pass, and the backward pass of every sequence."""

import pytest
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.utils.config import omega_conf_to_dataclass

from support.tiny_model import tiny_model
from support.verl_runs import compose_config
from verl_ext.config.view import RunConfig
from verl_ext.trainer.engine import shortcuts
from verl_ext.trainer.engine.passes import work_metrics

ACTOR = "actor_rollout_ref.actor"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    overrides = [f"{ACTOR}.use_kl_loss=false", f"{ACTOR}.ppo_mini_batch_size=2"]
    return compose_config("+ext=agentic_rag", "ext.device=cpu", f"actor_rollout_ref.model.path={folder}", *overrides)


def under(config, *overrides):
    changed = config.copy()
    OmegaConf.set_struct(changed, False)
    changed.merge_with_dotlist(list(overrides))
    return shortcuts.Shortcuts(RunConfig(changed))


def test_only_a_steps_single_update_is_on_policy(config):
    assert under(config).is_on_policy(8, step=1)
    assert not under(config).is_on_policy(16, step=1)
    assert under(config, "trainer.critic_warmup=2").is_on_policy(8, step=2)


@pytest.mark.parametrize(
    "override",
    [
        f"{ACTOR}.ppo_epochs=2",
        "trainer.critic_warmup=2",
        "algorithm.rollout_correction.rollout_is=token",
        "algorithm.rollout_correction.rollout_rs=token_k1",
        "algorithm.rollout_correction.bypass_mode=true",
        "algorithm.use_kl_in_reward=true",
        "actor_rollout_ref.model.override_config.attention_dropout=0.1",
    ],
)
def test_what_needs_the_old_policy_first_keeps_its_pass(config, override):
    assert not under(config, override).is_on_policy(8, step=1)


@pytest.mark.parametrize(
    "override",
    ["use_kl_loss=true", "entropy_coeff=0.01", "policy_loss.loss_mode=kl_cov"],
)
def test_what_reads_sequences_without_advantage_keeps_their_backward_pass(config, override):
    assert under(config).skips_zero_advantage
    assert not under(config, f"{ACTOR}.{override}").skips_zero_advantage


@pytest.mark.parametrize("mode", sorted(shortcuts._PROPORTIONAL_LOSSES))
def test_under_each_listed_loss_a_sequence_without_advantage_changes_no_gradient(config, mode):
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    actor.global_batch_info.update(dp_size=1, batch_num_tokens=12, global_batch_size=3)
    old, noise, advantages = torch.randn(3, 3, 4, generator=torch.Generator().manual_seed(0))
    advantages[2] = 0

    def gradient(rows):
        new = (old + 0.1 * noise).requires_grad_()
        inputs = old[:rows], new[:rows], advantages[:rows], torch.ones(rows, 4, dtype=torch.bool)
        loss, _ = get_policy_loss_fn(mode)(*inputs, loss_agg_mode="token-mean", config=actor)
        return torch.autograd.grad(loss, new)[0]

    assert gradient(2).any()
    torch.testing.assert_close(gradient(3), gradient(2))


def test_token_counts_are_totals_over_a_steps_updates():
    means = {"tokens_computed": 10.5, "tokens_backward": 4, "tokens_separate": 30, "kernel_fallback": 0.5}
    means["max_pass_tokens"] = 7
    totals = work_metrics({f"actor/{name}": mean for name, mean in means.items()}, updates=2)
    assert list(totals.values()) == [21, 8, 60, 7, 1]
