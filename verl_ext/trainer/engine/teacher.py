"""On-policy distillation, under verl's own keys and loss.

verl's teachers are inference servers, which would read a packed sequence as one text. Ours is a second reference model
on the training ranks, so it scores each token in the context that sampled it.
"""

from functools import partial
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from transfer_queue import KVBatchMeta
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import DistillationConfig
from verl.workers.engine_workers import ActorRolloutRefWorker

from verl_ext.config.view import RunConfig
from verl_ext.trainer.engine.passes import distilling_loss
from verl_ext.trainer.rollout.store import read_fields, with_info, write_tensors


def teacher_model(config: RunConfig) -> DictConfig:
    """The actor's `model` section, with the teacher's weights and nothing that belongs to the student's."""
    assert config.teacher is not None
    own = dict.fromkeys(("hf_config_path", "tokenizer_path", "lora_adapter_path"))
    model: Any = OmegaConf.merge(config.model, own, {"path": config.teacher.model_path, "lora_rank": 0})
    model.override_config = {}
    return model


class Teacher:
    """Starts its workers in `pool`, and gives the `actor` the loss that reads its scores."""

    def __init__(self, config: RunConfig, pool: RayResourcePool, actor: RayWorkerGroup) -> None:
        sections = config.raw.actor_rollout_ref.copy()
        sections.model = teacher_model(config)
        worker = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config=sections, role="ref")
        self._workers = RayWorkerGroup(pool, worker, device_name=config.trainer.device)
        self._workers.init_model()
        self._temperature = config.select("distillation.teacher_models.teacher_model.inference.temperature")
        loss = DistillationConfig(distillation_loss=omega_conf_to_dataclass(config.raw.distillation.distillation_loss))
        actor.set_loss_fn(
            partial(distilling_loss, config=omega_conf_to_dataclass(config.actor), distillation_config=loss)
        )

    def score(self, batch: KVBatchMeta) -> None:
        """Store `teacher_logprobs`, as verl's own teachers do."""
        options = {"calculate_entropy": False, "compute_loss": False, "temperature": self._temperature}
        self._workers.compute_ref_log_prob(with_info(batch, options))
        rows = read_fields(batch.partition_id, batch.keys, ["log_probs"]).values()
        write_tensors(batch.partition_id, batch.keys, {"teacher_logprobs": [row["log_probs"][:, None] for row in rows]})
