"""Our trainer as verl makes it, without Ray."""

import pytest
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from verl_ext.trainer.trainer import ExtTrainer


class UsersCallback(CheckpointCallback):
    """Calls what a test has left on the trainer."""

    def on_save(self, trainer, **event):
        trainer.after_saving(**event)


class UsersSampler(ReplayBuffer):
    """Polls once, and gives the batch that a test has left on it."""

    def sample(self, global_steps, partition_id, batch_size):
        self._wait_for_next_poll(partition_id, float("inf"))
        return self.batch, {"users": 1}


def make_trainer(config):
    """It has run `__init__` only, so it has no workers and no data."""
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("VERL_ENGINE_VENDOR", "verl_ext")
        variables.setenv("VERL_ENGINE_DEVICE", "cuda")
        return ExtTrainer(config)
