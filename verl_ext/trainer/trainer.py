"""verl's synchronous trainer, taught about packed rows."""

from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.device import get_device_name
from verl.utils.tensordict_utils import list_of_dict_to_tensordict
from verl.workers.engine import EngineRegistry

from verl_ext.trainer import NAME
from verl_ext.trainer.engine import PopMaskEngine
from verl_ext.trainer.gap import gap_metrics
from verl_ext.trainer.screening import ScreenedBuffer, extra_fields


@register_trainer(NAME)
class ExtTrainer(PPOTrainerSync):
    """Overrides private steps of verl's loop, which offers no hooks that see a batch."""

    def __init__(self, config: DictConfig) -> None:
        config.trainer.v1.trainer_mode = "sync"  # any other name turns on asynchronous paths
        config.trainer.device = get_device_name()  # the launching process knows no CPU platform
        # Without its vendor, verl would silently take the stock engine and train with no mask.
        for model_type in ("language_model", "value_model"):
            if not issubclass(
                EngineRegistry.get_engine_cls(model_type, config.actor_rollout_ref.actor.strategy), PopMaskEngine
            ):
                raise RuntimeError(
                    f"verl chose an engine without the pop mask. Ray's workers need VERL_ENGINE_VENDOR={NAME}."
                )
        super().__init__(config)

    def _build_replay_buffer(self) -> ScreenedBuffer:
        buffer = super()._build_replay_buffer()
        buffer.poll_interval = 0.2  # verl's 2 s is longer than a small model's whole step
        return ScreenedBuffer(buffer, self.config)

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **options: Any) -> KVBatchMeta:
        batch = super()._balance_batch(batch, metrics, **options)
        # verl's padding rows copy the first row's depths, though their tokens are others.
        padding = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if tag.get("is_padding")}
        if padding:
            fields = list_of_dict_to_tensordict([{"depths": torch.arange(tag["seq_len"])} for tag in padding.values()])
            tq.kv_batch_put(keys=list(padding), partition_id=batch.partition_id, fields=fields)
        return batch

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        batch = super()._compute_old_log_prob(batch, metrics)
        recomputed = not self.config.algorithm.rollout_correction.bypass_mode
        if recomputed and self.config.actor_rollout_ref.rollout.calculate_log_probs:
            keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]
            fields = ["old_log_probs", "rollout_log_probs", "response_mask"]
            data = tq.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=fields)
            rows = zip(*(data[field].unbind() for field in fields), strict=True)
            gaps = [(trainer - sampler)[mask.bool()].abs() for trainer, sampler, mask in rows]
            before_pop = [extra["sampled_before_pop"] for extra in extra_fields(keys, batch.partition_id)]
            metrics.update(gap_metrics(gaps, before_pop))
        return batch
