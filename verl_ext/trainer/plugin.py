"""Registers our parts with verl. Every Ray worker of a `+ext=` run imports this, through VERL_USE_EXTERNAL_MODULES."""

import os

if os.environ.get("VERL_PLATFORM") == "cpu":
    import verl_ext.cpu.platform  # verl asks for the platform as its other modules are imported

from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

import verl_ext.trainer.engine.engines
import verl_ext.trainer.rollout.agent_loop
import verl_ext.trainer.trainer  # noqa: F401
from verl_ext.trainer import TRANSFORMERS_ROLLOUT, compat
from verl_ext.trainer.monitoring import lines


def _transformers_replica() -> type[RolloutReplica]:
    from verl_ext.cpu.rollout import TransformersReplica

    return TransformersReplica


# Both are imported on use, so a run with vLLM loads nothing of the CPU backend.
RolloutReplicaRegistry.register(TRANSFORMERS_ROLLOUT, _transformers_replica)
compat.register_weight_sender(TRANSFORMERS_ROLLOUT, "verl_ext.cpu.rollout.WeightSender")
compat.ignore_trl()
compat.keep_rendezvous_on_loopback()
compat.count_positions_as_text()
if os.environ.get(lines.QUIET_VARIABLE):
    lines.say_warnings()
