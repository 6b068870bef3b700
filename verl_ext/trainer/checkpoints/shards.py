"""Joining the weights that FSDP's ranks have saved. verl's merger does so too, but always rounds them to bf16."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor, Shard

from ragen_tasks.errors import InputError


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The complete tensors by name, in the dtype that they were saved in.

    `folder` is a role's part of a checkpoint, such as `global_step_3/actor`.
    """
    ranks = json.loads((folder / "fsdp_config.json").read_text(encoding="utf-8-sig"))["world_size"]
    paths = [folder / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
    try:  # mapping the files leaves the copies of replicated shards unread
        by_rank = [torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in paths]
    except pickle.UnpicklingError as error:
        raise InputError(f"{folder} holds more than tensors, and loading it could run code. {error}") from None
    return {name: _joined(name, [saved[name] for saved in by_rank]) for name in by_rank[0]}


def _joined(name: str, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """One tensor from each rank's part of it."""
    first = parts[0]
    if not isinstance(first, DTensor):  # a buffer, or a weight of a model that one rank holds
        if not all(torch.equal(first, other) for other in parts[1:]):
            raise InputError(f"{name} is not sharded, yet it differs between the ranks. Export another checkpoint.")
        return first.clone()
    # Under hybrid sharding the mesh is (replicas, shards), and the first replica's ranks hold everything.
    *replication, placement = first.placements
    if type(placement) is not Shard or not all(other.is_replicate() for other in replication):
        raise InputError(f"{name} is laid out as {first.placements}. Only FSDP's own sharding can be exported.")
    shards = [part.to_local() for part in parts[: first.device_mesh.shape[-1]] if isinstance(part, DTensor)]
    joined = torch.cat(shards, dim=placement.dim).detach()
    if joined.shape != first.shape:
        raise InputError(f"The shards of {name} give the shape {list(joined.shape)}, not {list(first.shape)}.")
    return joined
