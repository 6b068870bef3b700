"""The trainer's collaborator that saves and resumes."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
from verl.trainer.ppo.v1 import PPOTrainer

from verl_ext.config.readers import matches
from verl_ext.config.view import RunConfig
from verl_ext.processors import copy_processor
from verl_ext.trainer import compat
from verl_ext.trainer.checkpoints import manifest
from verl_ext.trainer.checkpoints.identity import RunIdentity
from verl_ext.trainer.checkpoints.manifest import CheckpointState
from verl_ext.trainer.monitoring.lines import say
from verl_ext.trainer.monitoring.reporter import Reporter

#: Where one of these has changed, the saved place in the data means nothing.
_DATA_ORDER = """
    tasks training_instances instances_a_step data.train_files data.seed data.shuffle data.gen_batch_size
    algorithm.filter_groups.enable trainer.v1.sampler.sync_refill_failed_groups trainer.v1.colocate_async
"""


class Checkpointer(CheckpointCallback):
    """Goes on only from complete checkpoints of the same run, with the state that verl does not keep.

    It stands before the user's checkpoint callback, and takes the limits on checkpoints out of `config`.
    """

    def __init__(self, config: RunConfig, reporter: Reporter, users_callback: CheckpointCallback) -> None:
        self._config, self._reporter, self._users_callback = config, reporter, users_callback
        self._limits = _take_limits(config.trainer)

    def resume(self, trainer: PPOTrainer, load: Callable[[], None]) -> None:
        """Choose the checkpoint, have verl `load` it into `trainer`, and restore our own state."""
        settings = self._config.trainer
        self._run = RunIdentity.of(trainer.as_started, trainer.train_dataset)
        folder = manifest.resume_point(self._config, self._run)
        if folder is None:
            settings.resume_mode, settings.resume_from_path = "disable", None
            load()
            return
        settings.resume_mode, settings.resume_from_path = "resume_path", str(folder)
        state = manifest.read_state(folder)
        with ExitStack() as patches:
            if changes := self._run.changes(state.run):  # what was played under other settings is not trained on
                patches.enter_context(compat.ignoring_saved_episodes())
            if any(matches(key, _DATA_ORDER) for key in changes):
                patches.enter_context(compat.ignoring_saved_order(trainer.train_dataloader))
            else:
                self._reporter.health, self._reporter.tokens = state.health, state.tokens
            load()
        if state.kl_coefficient is not None and self._config.has_adaptive_kl:
            trainer.kl_ctrl_in_reward.value = state.kl_coefficient

    def begin(self, step: int) -> None:
        """Mark the folder to which verl is about to save."""
        manifest.begin(self._folder(step))

    def validated(self, step: int, metrics: Mapping[str, float]) -> None:
        """Rank the step's checkpoint by mean success and then mean reward, or else by verl's own main metrics."""
        scores = []
        for pattern in ("val/*/success_rate", "val/*/reward") if self._config.ext.tasks else ("val-core/*/mean@*",):
            values = [value for name, value in metrics.items() if fnmatchcase(name, pattern)]
            scores += [fmean(values)] if values else []
        if scores and not self._config.trainer.val_only:
            manifest.record_validation(self._folder(step), scores)

    def report_best(self) -> None:
        """Name the best of the checkpoints that are kept."""
        root = Path(self._config.trainer.default_local_dir)
        if folder := manifest.best([folder for folder in manifest.states(root) if (folder / "actor").is_dir()]):
            say(f"the best validated checkpoint is {folder}.")

    def _folder(self, step: int) -> Path:
        return Path(self._config.trainer.default_local_dir, f"global_step_{step}")

    def on_save(self, trainer: PPOTrainer, global_step: int, checkpoint_dir: str, **event: Any) -> None:
        """Make what verl has saved count, tell the user's callback, and only then remove older checkpoints."""
        folder = Path(checkpoint_dir)
        # verl saves a processor only if it could load it. The model's folder may be gone, and that must cost no step.
        with suppress(OSError):
            copy_processor(self._run.model, folder / "actor/huggingface")
        state = CheckpointState(
            step=global_step,
            saved_at=time.time(),
            run=self._run,
            dtype=self._config.compute_dtype,
            lora_adapter_path=self._config.model.lora_adapter_path,
            kl_coefficient=float(trainer.kl_ctrl_in_reward.value) if self._config.has_adaptive_kl else None,
            health=self._reporter.health,
            tokens=self._reporter.tokens,
            files=manifest.file_sizes(folder),
        )
        manifest.commit(folder, state)
        self._users_callback.on_save(trainer=trainer, global_step=global_step, checkpoint_dir=checkpoint_dir, **event)
        for role, limit in self._limits.items():
            manifest.prune(folder.parent, self._run, role, limit)


def _take_limits(settings: DictConfig) -> dict[str, int | None]:
    """How many checkpoints each role keeps. verl is left with no limit.

    It would remove old checkpoints before the new one is complete, and it forgets those from before a restart.
    """
    limits = {"actor": settings.max_actor_ckpt_to_keep, "critic": settings.max_critic_ckpt_to_keep}
    settings.max_actor_ckpt_to_keep = settings.max_critic_ckpt_to_keep = None
    if settings.get("remove_previous_ckpt_in_save"):
        settings.remove_previous_ckpt_in_save = False
        return dict.fromkeys(limits, 1)
    return limits
