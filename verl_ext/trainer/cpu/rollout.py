"""Registers `rollout.name=transformers`: how verl starts our server and sends it weights."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from verl_ext.trainer.cpu.server import TransformersServer

ROLLOUT = "transformers"

_BUCKET_BYTES = 64 * 2**20


def _server_name(replica_rank: int) -> str:
    return f"{ROLLOUT}_server_{replica_rank}"


class TransformersReplica(RolloutReplica):
    """One server for each rank."""

    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank)
        actor = ray.remote(TransformersServer).options(name=name, num_cpus=0, max_concurrency=self.max_concurrency)
        server = actor.remote(self.config, self.model_config)
        await server.ready.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def sleep(self) -> None:
        """The server shares no device memory with training, so it has none to give up."""

    wake_up = sleep


class WeightSender(BaseRollout):
    """Lives in a training worker, and streams its weights to that rank's server."""

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **kwargs: Any
    ) -> None:
        if kwargs.get("peft_config") is not None:
            raise NotImplementedError(
                "The CPU backend serves no LoRA adapters. Set actor_rollout_ref.model.lora_rank=0."
            )
        server = ray.get_actor(_server_name(self.device_mesh["dp"].get_local_rank()))
        bucket: dict[str, torch.Tensor] = {}
        for name, tensor in weights:
            bucket[name] = tensor.detach()
            if sum(part.nbytes for part in bucket.values()) >= _BUCKET_BYTES:
                await server.load_weights.remote(bucket)
                bucket = {}
        await server.load_weights.remote(bucket)
        await server.finish_update.remote(global_steps)

    async def resume(self, tags: list[str]) -> None:
        """Nothing was released."""

    async def release(self) -> None:
        """The server keeps its memory."""


RolloutReplicaRegistry.register(ROLLOUT, lambda: TransformersReplica)
_ROLLOUT_REGISTRY[ROLLOUT, "async"] = f"{__name__}.{WeightSender.__name__}"  # verl has no public way to add one
