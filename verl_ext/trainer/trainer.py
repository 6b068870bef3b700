"""verl's synchronous trainer, taught about packed rows, rejection and token-level advantages."""

from contextlib import ExitStack
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.utils.device import get_device_name
from verl.utils.tensordict_utils import assign_non_tensor_data, list_of_dict_to_tensordict
from verl.workers.engine import EngineRegistry

from ragen_tasks.envs.qa.task import RagTask
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer import NAME
from verl_ext.trainer.balancing import keep_groups_together
from verl_ext.trainer.cpu.client import BatchingClient
from verl_ext.trainer.cpu.rollout import ROLLOUT
from verl_ext.trainer.credit import token_advantages
from verl_ext.trainer.dataset import open_tasks
from verl_ext.trainer.engine import PopMaskEngine
from verl_ext.trainer.gap import gap_metrics
from verl_ext.trainer.heartbeat import Heartbeat
from verl_ext.trainer.reporting import ReportingTrainer
from verl_ext.trainer.screening import ScreenedBuffer, only
from verl_ext.trainer.selection import Advantage, Played, Selector


@register_trainer(NAME)
class ExtTrainer(ReportingTrainer):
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
        self._selector = Selector(config)
        self._advantages: dict[str, Advantage] = {}  # of this step's kept rows

    def init(self) -> None:
        super().init()
        # verl starts the workers that play episodes next, with this config, on every node that Ray has.
        self._sharing = ExitStack()
        (_, task), *others = open_tasks(ExtSettings.of(self.config.ext)).values()
        one_node = sum(node["Alive"] for node in ray.nodes()) == 1
        if (
            one_node
            and not others
            and isinstance(task, RagTask)
            and (url := self._sharing.enter_context(task.sharing()))
        ):
            OmegaConf.update(self.config, "ext.env.retriever", url, force_add=True)
            print(f"verl_ext: the workers share one retriever, at {url}.", flush=True)

    def get_llm_client(self) -> Any:
        if self.config.actor_rollout_ref.rollout.name == ROLLOUT:
            return BatchingClient(self.llm_server_manager.server_handles)
        return super().get_llm_client()

    def fit(self, agent_loop_manager: Any) -> None:
        self._heartbeat = Heartbeat(agent_loop_manager.agent_loop_workers, self.config.ext.hang_seconds)
        with self._sharing:
            super().fit(agent_loop_manager)

    def _build_replay_buffer(self) -> ScreenedBuffer:
        return ScreenedBuffer(super()._build_replay_buffer(), self.config, lambda: self._heartbeat.check())

    def _next_train_batch(self, num_prompts: int | None = None) -> TensorDict:
        batch = super()._next_train_batch(num_prompts)
        assign_non_tensor_data(batch, "training", True)  # verl does not tell an agent loop whether it validates
        return batch

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **options: Any) -> KVBatchMeta:
        # The last step that sees the whole batch before any forward pass.
        played = {key: Played(**self.replay_buffer.reports[key]["played"]) for key in batch.keys}
        self._advantages, figures = self._selector.select(played)
        metrics.update(figures)
        batch = super()._balance_batch(only(batch, list(self._advantages)), metrics, **options)
        keep_groups_together(batch, list(self._advantages), self.actor_rollout_wg.world_size, metrics)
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
            before_pop = [self.replay_buffer.reports[key]["sampled_before_pop"] for key in keys]
            metrics.update(gap_metrics(gaps, before_pop))
        return batch

    def _compute_advantage(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        # A registered estimator would see neither the rejected rows nor where actions lie.
        batch = super()._compute_advantage(batch, metrics)
        fields = ["advantages", "returns", "loss_mask"]  # rollout correction may have changed `response_mask`
        if self.config.ext.bi_level_gae:
            fields += ["values", "rm_scores"] + ["token_level_rewards"] * self.config.algorithm.use_kl_in_reward
        data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)
        rows = zip(*([row.float().numpy() for row in data[field].unbind()] for field in fields), strict=True)
        named = {key: dict(zip(fields, row, strict=True)) for key, row in zip(batch.keys, rows, strict=True)}
        columns = token_advantages(named, self._advantages, self.config)
        nested = {
            name: torch.nested.as_nested_tensor([torch.from_numpy(row).float() for row in own], layout=torch.jagged)
            for name, own in columns.items()
        }
        return tq.kv_batch_put(
            keys=batch.keys, partition_id=batch.partition_id, fields=TensorDict(nested, batch_size=len(batch))
        )
