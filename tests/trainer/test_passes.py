"""What the scheduling of passes relies on. test_engine.py checks the updates that they give."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.config import ActorConfig, DistillationConfig, DistillationLossConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss

from verl_ext.trainer.engine.passes import MicroBatch, Reach, distilling_loss, reach_of


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize("mode", sorted(POLICY_LOSS_REGISTRY.keys() - {"bypass_mode"}))
def test_a_loss_is_called_tokenwise_or_a_sum_over_sequences_exactly_if_it_is_one(mode, on_policy):
    policy_loss = PolicyLossConfig(loss_mode=mode, dro_beta=0.5, kl_cov_ratio=0.3, clip_cov_ratio=1.0, clip_cov_lb=0.01)
    config = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, policy_loss=policy_loss)
    config.global_batch_info.update(dp_size=1, batch_num_tokens=24, global_batch_size=3)
    old, noise, advantages = torch.randn(3, 3, 8, generator=torch.Generator().manual_seed(0))

    def gradient(rows=3, shift=0.0):
        """At the first half of the first sequence."""
        new = (old + 0.1 * noise + shift * (torch.arange(8) >= 4) * advantages).requires_grad_()
        inputs = (new.detach() if on_policy else old)[:rows], new[:rows], advantages[:rows], torch.ones(rows, 8).bool()
        loss, _ = POLICY_LOSS_REGISTRY[mode](*inputs, loss_agg_mode="token-mean", config=config)
        return torch.autograd.grad(loss, new)[0][0, :4]

    reach = reach_of(partial(ppo_loss, config=config), on_policy)
    is_tokenwise = all(torch.allclose(gradient(), gradient(shift=shift)) for shift in (-9.0, 9.0))
    sums_rows = torch.allclose(gradient(), gradient(rows=1))
    if mode in ("kl_cov", "clip_cov"):  # they choose among all tokens, which need not change these four
        assert reach == Reach()
    else:
        assert reach == (is_tokenwise, sums_rows)


@pytest.mark.parametrize("mode", ["k1", "k2"])
@pytest.mark.parametrize("is_padding", [False, True])
def test_a_teacher_pulls_each_sampled_token_towards_its_own_score(mode, is_padding):
    mask, by_policy_gradient = torch.tensor([1, 1, 0, 1]) * (not is_padding), mode == "k1"
    values = {"responses": 1, "old_log_probs": -2.0, "advantages": 0.0, "rollout_is_weights": 0.5}
    row = {name: torch.full((4,), value) for name, value in values.items()}
    row |= {"prompts": torch.ones(2), "response_mask": mask, "teacher_logprobs": -torch.ones(6, 1)}
    nested = {name: torch.nested.as_nested_tensor([value], layout=torch.jagged) for name, value in row.items()}
    data = get_tensordict(nested, {"dp_size": 1, "batch_num_tokens": 3, "global_batch_size": 1})
    student = torch.full((6,), -2.0, requires_grad=True)
    teacher = DistillationLossConfig(loss_mode=mode, use_policy_gradient=by_policy_gradient)
    loss, _ = distilling_loss(
        config=ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True),
        distillation_config=DistillationConfig(distillation_loss=teacher),
        model_output={"log_probs": torch.nested.nested_tensor_from_jagged(student, torch.tensor([0, 6]))},
        data=data,
    )
    expected = -torch.nn.functional.pad(mask, (1, 1)) / 3 * (0.5 if by_policy_gradient else 1)
    assert torch.allclose(torch.autograd.grad(loss, student)[0], expected)


def test_nothing_is_assumed_of_another_loss_function():
    assert reach_of(lambda **_: None, on_policy=True) == Reach(is_tokenwise=False, sums_rows=False)


@pytest.mark.parametrize(
    ("depths", "loss_mask", "message"),
    [([0, 1], [1], "do not line up"), ([1, 2, 3], [1], "do not line up"), ([0, 1, 1], [1, 1], "follow its parent")],
)
def test_sequences_that_pack_did_not_make_are_refused(depths, loss_mask, message):
    columns = {"input_ids": [5, 6, 7], "depths": depths, "loss_mask": loss_mask}
    nested = {name: torch.nested.nested_tensor([row], layout=torch.jagged) for name, row in columns.items()}
    with pytest.raises(RuntimeError, match=message):
        MicroBatch.of(TensorDict(nested, batch_size=1), pops=True)
