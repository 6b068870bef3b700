"""How verl starts the server of `rollout.name=transformers`, and sends it weights."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from verl_ext.cpu.server import TransformersServer

_BUCKET_BYTES = 64 * 2**20
_MAX_CALLS = 2**20  # or requests that wait for the end of an update could keep the update itself out


def _server_name(replica_rank: int) -> str:
    return f"transformers_server_{replica_rank}"


class TransformersReplica(RolloutReplica):
    """One server for each rank."""

    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank)
        actor = ray.remote(TransformersServer).options(name=name, num_cpus=0, max_concurrency=_MAX_CALLS)
        server = actor.remote(self.config, self.model_config, replicas=self.gpus_per_node, rank=self.replica_rank)
        await server.ready.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def wake_up(self) -> None:
        """The server takes memory as it needs it."""


class WeightSender(BaseRollout):
    """Lives in a training worker, and streams its weights to that rank's server."""

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = True,
    ) -> None:
        """Under LoRA, verl sends the base weights once, with `base_sync_done` false, and then only the adapter."""
        server = ray.get_actor(_server_name(self.device_mesh["dp"].get_local_rank()))
        bucket: dict[str, torch.Tensor] = {}
        size = 0
        for name, tensor in weights:
            bucket[name] = tensor.detach()
            if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
                await server.receive.remote(bucket)
                bucket, size = {}, 0
        await server.update.remote(bucket, global_steps, peft_config if base_sync_done else None)

    async def resume(self, tags: list[str]) -> None:
        """The server takes memory as it needs it."""

    async def release(self) -> None:
        """The replica has put the server to sleep."""
