"""Which of the actor's passes a step can do without. Neither shortcut changes the update.

The only update of a step is its own old policy, so its loss takes the detached log-probabilities for the old ones. The
engine keeps them and the entropy, and gives them back when verl asks for the old policy's pass, after the update. So
verl's own code still makes its metrics of them. And a sequence without advantage may need no backward pass.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_corr_metrics_from_logprobs
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.workers.utils.padding import response_from_nested

from verl_ext.config.view import RunConfig
from verl_ext.trainer.engine.passes import SKIP_ZERO_ADVANTAGE
from verl_ext.trainer.rollout.store import read_fields, read_padded, with_info, write_tensors

#: verl's policy losses whose gradient is 0 on a sequence without advantage, whatever else the micro-batch holds.
_PROPORTIONAL_LOSSES = {"vanilla", "gspo", "gpg", "cispo", "sapo", "dppo_tv", "dppo_kl"}
_NOISE_SETTING = re.compile("drop|jitter")
#: Keys of a batch's `extra_info`: for such an update, and for the request that follows it.
ON_POLICY, RECALL = "verl_ext_on_policy", "verl_ext_recall"
Outputs = dict[str, torch.Tensor]  # nested, with one entry a token


class Shortcuts:
    """Reads verl's settings for what needs the old policy's pass, and the backward pass of every sequence."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config

    def updates(self, sequences: int) -> int:
        """How many optimizer steps the actor takes on a padded batch."""
        actor = self._config.actor
        return actor.ppo_epochs * sequences // (actor.ppo_mini_batch_size * self._config.rollouts)

    def is_on_policy(self, sequences: int, step: int) -> bool:
        """Whether the old log-probabilities are the update's own, and nothing reads them before it."""
        config, correction = self._config, self._config.algorithm.rollout_correction
        return not (
            self.updates(sequences) != 1
            or step < config.trainer.critic_warmup
            or correction.bypass_mode
            or correction.rollout_is
            or correction.rollout_rs
            or config.algorithm.use_kl_in_reward
            or self._trains_with_noise
        )

    @property
    def skips_zero_advantage(self) -> bool:
        """Whether a sequence with no advantage on any token adds nothing to the gradient."""
        actor = self._config.actor
        has_other_terms = actor.use_kl_loss or actor.entropy_coeff or self._config.teacher is not None
        return actor.policy_loss.loss_mode in _PROPORTIONAL_LOSSES and not has_other_terms

    def for_update(self, batch: KVBatchMeta, on_policy: bool) -> KVBatchMeta:
        """The batch, with what the engine may leave out of its update."""
        return with_info(batch, {ON_POLICY: on_policy, SKIP_ZERO_ADVANTAGE: self.skips_zero_advantage})

    @cached_property
    def _trains_with_noise(self) -> bool:
        """Whether the model may have dropout or the like, which the old policy's pass goes without."""
        model = omega_conf_to_dataclass({**self._config.model, "load_tokenizer": False})
        settings = model.hf_config.get_text_config().to_dict()
        rates = [value for name, value in settings.items() if _NOISE_SETTING.search(name)]
        return any(rates) or model.lora_adapter_path is not None  # a saved adapter brings its own dropout


def defer_old_log_probs(batch: KVBatchMeta) -> KVBatchMeta:
    """Store NaN for them, since verl reads the field for its diagnostics. Any real use would then show."""
    masks = read_fields(batch.partition_id, batch.keys, ["response_mask"]).values()
    blanks = [torch.full(fields["response_mask"].shape, torch.nan) for fields in masks]
    return write_tensors(batch.partition_id, batch.keys, {"old_log_probs": blanks})


def recalling(batch: KVBatchMeta) -> KVBatchMeta:
    """The batch, for which the actor gives the outputs of its last update in place of a pass."""
    return with_info(batch, {RECALL: True, "disable_auto_offload": True})


def off_policy_metrics(batch: KVBatchMeta) -> dict[str, float]:
    """verl's `rollout_corr/` diagnostics, from the log-probabilities that are stored now."""
    fields = ["old_log_probs", "rollout_log_probs", "response_mask"]
    return compute_rollout_corr_metrics_from_logprobs(*read_padded(batch, fields))


class OnPolicyLoss:
    """Wraps verl's loss function for one update, and keeps that update's outputs."""

    def __init__(self, loss_function: Callable[..., Any]) -> None:
        self._loss_function = loss_function
        self._kept: dict[tuple[bytes, ...], Outputs] = {}

    def __call__(self, model_output: Outputs, data: TensorDict, **options: Any) -> Any:
        """The loss and metrics of a micro-batch."""
        data = data.clone(recurse=False)
        data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])
        if not get_non_tensor_data(data, "calculate_entropy", False):
            model_output = {name: values for name, values in model_output.items() if name != "entropy"}
        return self._loss_function(model_output=model_output, data=data, **options)

    def keep(self, outputs: Outputs, data: TensorDict) -> None:
        """Take the outputs of the whole update."""
        columns = {name: outputs[name].cpu().unbind() for name in ("log_probs", "entropy")}
        for row, identity in enumerate(_identities(data)):
            self._kept[identity] = {name: column[row] for name, column in columns.items()}

    def recall(self, data: TensorDict) -> dict[str, Any]:
        """What a forward pass over the update's sequences would have given before it, in the order of `data`."""
        rows = [self._kept[identity] for identity in _identities(data)]
        outputs = {
            name: torch.nested.nested_tensor([row[name] for row in rows], layout=torch.jagged) for name in rows[0]
        }
        return {"model_output": outputs, "loss": [], "metrics": {}}


def _identities(data: TensorDict) -> list[tuple[bytes, ...]]:
    """What decides each sequence's outputs. verl may shuffle a mini-batch, and the store's keys do not come with it."""
    columns = (data[name].cpu().unbind() for name in ("input_ids", "depths", "loss_mask"))
    return [tuple(tensor.numpy().tobytes() for tensor in row) for row in zip(*columns, strict=True)]
