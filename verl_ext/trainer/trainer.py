"""verl's trainer, taught about packed episodes, rejection and token-level advantages."""

import logging
import os
import time
from contextlib import ExitStack
from typing import Any

import ray
import torch
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.experimental.agent_loop import AgentLoopManager
from verl.trainer.ppo.v1 import PPOTrainer, PPOTrainerColocateAsync, PPOTrainerSync, register_trainer
from verl.utils.debug import marked_timer
from verl.utils.device import get_device_name
from verl.workers.rollout.llm_server import LLMServerClient

from verl_ext.config.view import RunConfig
from verl_ext.trainer import ASYNC_NAME, NAME, TRANSFORMERS_ROLLOUT
from verl_ext.trainer.checkpoints.checkpointer import Checkpointer
from verl_ext.trainer.credit.assignment import Advantage, store_advantages, store_costs
from verl_ext.trainer.credit.selection import Selector
from verl_ext.trainer.dataset import open_tasks
from verl_ext.trainer.engine.balancing import keep_groups_together, mend_padding
from verl_ext.trainer.engine.engines import check_engines
from verl_ext.trainer.engine.passes import work_metrics
from verl_ext.trainer.engine.shortcuts import Shortcuts, defer_old_log_probs, off_policy_metrics, recalling
from verl_ext.trainer.engine.teacher import Teacher
from verl_ext.trainer.monitoring.collapse import CollapseMeter
from verl_ext.trainer.monitoring.health import measure_gap, staleness
from verl_ext.trainer.monitoring.heartbeat import Heartbeat
from verl_ext.trainer.monitoring.lines import sample_lines, say
from verl_ext.trainer.monitoring.reporter import Reporter
from verl_ext.trainer.rollout.records import EpisodeRecord, adopt_rows, read_records
from verl_ext.trainer.rollout.resuming import resuming
from verl_ext.trainer.rollout.reward_managers import use_unpacking_manager
from verl_ext.trainer.rollout.screening import Screen, ScreenedBuffer
from verl_ext.trainer.rollout.store import group_of, narrowed

logger = logging.getLogger(__name__)


@register_trainer(NAME)
class ExtTrainer(PPOTrainerSync):
    """The trainer of `+ext=` runs, which hands each step of verl's loop to a collaborator.

    compat.py says for each private method here why no public hook serves.
    """

    total_training_steps: int
    checkpoint_callback: Any
    teacher: Teacher | None = None

    def __init__(self, config: DictConfig) -> None:
        self.settings = settings = RunConfig(config)
        check_engines(settings.actor.strategy)
        settings.trainer.v1.trainer_mode = "colocate_async" if settings.is_async else "sync"  # verl's paths go by it
        settings.trainer.device = get_device_name()  # the launching process knows no CPU platform
        os.environ.setdefault("TENSORBOARD_DIR", f"{settings.trainer.default_local_dir}/tensorboard")
        self.ext = settings.ext
        self.screen = Screen(settings)
        self.selector = Selector(settings)
        self.shortcuts = Shortcuts(settings)
        self.reporter = Reporter(settings)
        self.collapse = CollapseMeter(settings)
        self._records: dict[str, EpisodeRecord] = {}  # of the last batch without the failed, and later the rejected
        self._advantages: dict[str, Advantage] = {}  # of those that rejection kept
        self._sharing = ExitStack()

        self.as_started = RunConfig(config.copy())  # a checkpoint knows the run by it
        if settings.teacher is not None:
            config.distillation.enabled = False  # or verl would start servers for it
        if not self.ext.tasks:
            use_unpacking_manager(settings)
        # verl says that it ignores this limit, which our buffer applies.
        logging.getLogger(PPOTrainer.__module__).addFilter(lambda record: "max_num_gen_batches" not in str(record.msg))
        super().__init__(config)
        ScreenedBuffer.mix_into(self.replay_buffer, self)
        self.checkpointer = self.checkpoint_callback = Checkpointer(settings, self.reporter, self.checkpoint_callback)

    def init(self) -> None:
        """Start verl's workers, and the retriever that those which play episodes can share."""
        if (cpus := ray.cluster_resources().get("CPU", 0)) <= (reserved := self.settings.reserved_cpus):
            logger.warning(
                "Ray has %d CPUs, and verl waits until it has %d. `ray start --num-cpus` may name more than there are.",
                *(cpus, reserved + 1),
            )
        super().init()
        if self.settings.teacher is not None:
            self.teacher = Teacher(self.settings, next(iter(self.resource_pool_to_cls)), self.actor_rollout_wg)
        # verl starts the workers that play episodes next, with this config, on every node that Ray has.
        if len(self.ext.tasks) == 1 and sum(node["Alive"] for node in ray.nodes()) == 1:
            [task] = open_tasks(self.ext).values()
            for key, value in self._sharing.enter_context(task.sharing()).items():
                OmegaConf.update(self.config, f"ext.env.{key}", value, force_add=True)
                say(f"the workers share one {key}, at {value}.")

    def get_llm_client(self) -> LLMServerClient:
        """What the agent loops send their requests to."""
        kind, options = LLMServerClient, {}
        if self.settings.rollout.name == TRANSFORMERS_ROLLOUT:
            from verl_ext.cpu.client import BatchingClient

            kind, options = BatchingClient, {"servers": self.llm_server_manager.server_handles}
        return self.llm_server_manager.get_client(resuming(kind) if self.settings.is_async else kind, **options)

    def fit(self, agent_loop_manager: AgentLoopManager) -> None:
        """Train, and print the token totals even if the run ends in an error."""
        self.heartbeat = Heartbeat(agent_loop_manager.agent_loop_workers, self.ext.hang_seconds)
        try:
            with self._sharing:
                super().fit(agent_loop_manager)
        finally:
            self.checkpointer.report_best()
            self.reporter.report_end()

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, Any]) -> KVBatchMeta:
        """Play a batch, update on it, and add our figures to `metrics`."""
        started = time.monotonic()
        batch = super().step(metrics, timing_raw)
        self.reporter.report_step(self.global_steps, self.total_training_steps, time.monotonic() - started, metrics)
        self._perhaps_stop(self.reporter.health.stopping.after_step(metrics))
        return batch

    def _perhaps_stop(self, reason: str | None) -> None:
        """Make the next step the last, so that verl saves and validates as at any run's end."""
        if reason and self.ext.early_stop and self.global_steps + 1 < self.total_training_steps:
            self.total_training_steps = self.global_steps + 1
            logger.warning(
                "Step %d: the run stops after one more step (ext.early_stop): %s.", self.global_steps, reason
            )

    def screen_batch(
        self,
        batch: KVBatchMeta,
        instances: int,
        metrics: dict[str, Any],
        played: dict[str, EpisodeRecord] | None = None,
    ) -> KVBatchMeta:
        """The episodes of `batch` that did not fail. Where verl has replaced groups, `played` has the dropped too."""
        # In an order that does not depend on which episode ended first, so that a run can be repeated.
        played = dict(sorted((played or self.read(batch)).items(), key=lambda item: (item[1].index, item[1].sample)))
        self.reporter.collect(played, batch.partition_id)
        dropped = played.keys() - batch.keys
        records = {key: record for key, record in played.items() if key not in dropped}
        self._records, figures = self.screen.apply(records, batch.partition_id, instances)
        figures["ext/failed_episodes"] += sum(bool(played[key].failure) for key in dropped)
        metrics.update(figures)
        return narrowed(batch, list(self._records))

    def read(self, batch: KVBatchMeta) -> dict[str, EpisodeRecord]:
        """The record of each of a batch's episodes, by its key."""
        return read_records(batch) if self.ext.tasks else adopt_rows(batch, self.settings.reward.reward_model.enable)

    def _next_train_batch(self, num_prompts: int | None = None) -> TensorDict:
        batch = super()._next_train_batch(num_prompts)
        batch["training"] = torch.ones(len(batch), dtype=torch.bool)  # only a column is saved with unfinished prompts
        return batch

    def _compute_reward_colocate(self, batch: KVBatchMeta, metrics: dict[str, Any] | None = None) -> KVBatchMeta:
        scored = super()._compute_reward_colocate(batch, metrics)
        return self.screen_batch(scored, len(set(map(group_of, batch.keys))), {} if metrics is None else metrics)

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **options: Any) -> KVBatchMeta:
        actor, running_std = self.actor_rollout_wg.compute_log_prob, self.reporter.health.running_std
        metrics.update(self.collapse.measure(self.global_steps, self._records, self.tokenizer, actor, running_std))
        self._advantages, figures = self.selector.select(self._records)
        metrics.update(figures)
        kept = list(self._advantages)
        self._records = {key: self._records[key] for key in kept}
        batch = super()._balance_batch(narrowed(batch, kept), metrics, **options)
        keep_groups_together(batch, kept, self.actor_rollout_wg.world_size, metrics)
        mend_padding(batch)
        return batch

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        if self.teacher:
            with marked_timer("teacher", self.timing_raw):
                self.teacher.score(batch)
        if self.settings.is_async:
            metrics["ext/staleness"] = staleness(self._records.values(), self.global_steps - 1)
        if self.shortcuts.is_on_policy(len(batch), self.global_steps):
            return defer_old_log_probs(batch)
        return self._measure_old_policy(batch, metrics)

    def _measure_old_policy(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        batch = super()._compute_old_log_prob(batch, metrics)
        recomputed = not self.settings.algorithm.rollout_correction.bypass_mode
        if recomputed and self.settings.rollout.calculate_log_probs:
            version = self.global_steps - 1 if self.settings.is_async else 0
            metrics.update(measure_gap(batch.partition_id, self._records, version))
        return batch

    def _compute_advantage(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        store_costs(batch, self._advantages)
        batch = super()._compute_advantage(batch, metrics)
        if self.ext.tasks or self.selector.rejects:  # otherwise verl has seen all that there is to see
            batch = store_advantages(batch, self._advantages, self.settings)
        rejected = self.selector.rejected
        self.reporter.collect_credit(self.global_steps, self.total_training_steps, self._records, rejected)
        return batch

    def _update_actor(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        on_policy = self.shortcuts.is_on_policy(len(batch), self.global_steps)
        super()._update_actor(self.shortcuts.for_update(batch, on_policy), metrics)
        metrics.update(work_metrics(metrics, self.shortcuts.updates(len(batch))))
        if on_policy:
            self._measure_old_policy(recalling(batch), metrics)
            if self.settings.rollout.calculate_log_probs:
                metrics.update(off_policy_metrics(batch))
        return batch

    def _validate(self) -> dict[str, float]:
        metrics = super()._validate()
        metrics |= self.reporter.report_validation(self.global_steps, self.validation_generations_logger)
        self.checkpointer.validated(self.global_steps, metrics)
        self._perhaps_stop(self.reporter.health.stopping.after_validation(metrics))
        return metrics

    def _maybe_log_val_generations(self, inputs: list[str], outputs: list[str], scores: list[float]) -> None:
        if not self.ext.tasks:  # of tasks, the reporter logs transcripts in their place
            super()._maybe_log_val_generations(inputs, outputs, scores)
            prompt, response, score = min(zip(inputs, outputs, scores, strict=True))
            say(sample_lines(f"return {score:.3g}", [("prompt", prompt), ("model", response)]))

    def _val_metrics_update(self, sources: Any, uids: Any, figures: Any, *args: Any, **kwargs: Any) -> Any:
        figures = {"reward": figures["reward"]} if self.ext.tasks else figures
        return super()._val_metrics_update(sources, uids, figures, *args, **kwargs)

    def _save_checkpoint(self) -> None:
        self.checkpointer.begin(self.global_steps)
        super()._save_checkpoint()

    def _load_checkpoint(self) -> None:
        self.checkpointer.resume(self, super()._load_checkpoint)


@register_trainer(ASYNC_NAME)
class AsyncExtTrainer(PPOTrainerColocateAsync, ExtTrainer):
    """The same with verl's hooks for `colocate_async`, under which a step does not wait for its slowest episodes."""

    get_llm_client = ExtTrainer.get_llm_client
