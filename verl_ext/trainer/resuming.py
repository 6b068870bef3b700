"""The part of the trainer that saves and resumes."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from omegaconf import DictConfig
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from verl_ext.health import Health
from verl_ext.trainer import checkpoints
from verl_ext.trainer.checkpoints import RunIdentity


class ResumingTrainer(PPOTrainerSync):
    """Goes on only from whole checkpoints of the same run, with the state that verl does not keep."""

    def _load_checkpoint(self) -> None:
        self._run = RunIdentity.of(self.config, len(self.train_dataset))
        self._health, trainer = Health(), self.config.trainer
        folder = checkpoints.resume_point(self.config, self._run)
        trainer.resume_mode, trainer.resume_from_path = ("resume_path", str(folder)) if folder else ("disable", None)
        state = checkpoints.read_state(folder) if folder else None
        if state and self._run.changes(state.run).keys() - {"model"}:  # other data, so their order starts anew
            with patch.object(self.train_dataloader, "load_state_dict"):
                super()._load_checkpoint()
        else:
            super()._load_checkpoint()
            self._health = state.health if state else self._health
        if state and state.kl_coefficient is not None and self._adapts_kl():
            self.kl_ctrl_in_reward.value = state.kl_coefficient

    def _save_checkpoint(self) -> None:
        trainer, callback = self.config.trainer, self.checkpoint_callback
        root = Path(trainer.default_local_dir)
        folder = root / f"global_step_{self.global_steps}"
        only_last = trainer.get("remove_previous_ckpt_in_save")
        keep = {role: 1 if only_last else trainer.get(f"max_{role}_ckpt_to_keep") for role in ("actor", "critic")}

        def commit(**arguments: Any) -> None:
            kl = float(self.kl_ctrl_in_reward.value) if self._adapts_kl() else None
            checkpoints.commit(folder, self.global_steps, self.config, self._run, self._health, kl)
            callback.on_save(**arguments)

        checkpoints.begin(folder)
        # verl would remove old checkpoints before this one is whole, and forgets those from before a restart.
        keeping_all = SimpleNamespace(**self.config)
        keeping_all.trainer = DictConfig({key: value for key, value in trainer.items() if "_ckpt_" not in key})
        with patch.multiple(self, config=keeping_all, checkpoint_callback=SimpleNamespace(on_save=commit)):
            super()._save_checkpoint()
        for role, count in keep.items():
            checkpoints.prune(root, role, count)

    def _adapts_kl(self) -> bool:
        return self.config.algorithm.use_kl_in_reward and self.config.algorithm.kl_ctrl.type == "adaptive"
