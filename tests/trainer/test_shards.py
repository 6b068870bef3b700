"""Joining saved shards, for the layouts that the two-rank run of test_games.py does not have."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from ragen_tasks.errors import InputError
from verl_ext.trainer.checkpoints.export import read_weights

WEIGHT = torch.rand(5, 3, generator=torch.Generator().manual_seed(0))  # no value of it is exact in bf16


def save_shards(folder, shape, placements, saved_by):
    """As verl saves on a device mesh of this shape. `saved_by(rank)` gives that rank's part of WEIGHT, and a buffer."""
    ranks = torch.Size(shape).numel()
    (folder / "fsdp_config.json").write_text(json.dumps({"world_size": ranks}))
    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        try:
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
            part, buffer = saved_by(rank)
            weight = DTensor.from_local(part.clone(), mesh, placements, shape=WEIGHT.shape, stride=WEIGHT.stride())
            torch.save({"weight": weight, "buffer": buffer}, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "rows"),
    [((1,), [5]), ((3,), [2, 2, 1]), ((4,), [2, 2, 1, 0]), ((2, 2), [3, 2])],
    ids=["one rank", "uneven shards", "an empty shard", "hybrid sharding"],
)
def test_shards_are_joined_with_every_bit(tmp_path, shape, rows):
    placements = [Replicate(), Shard(0)][-len(shape) :]
    save_shards(tmp_path, shape, placements, lambda rank: (WEIGHT.split(rows)[rank % len(rows)], WEIGHT[0]))
    weights = read_weights(tmp_path)
    assert torch.equal(weights["weight"], WEIGHT) and torch.equal(weights["buffer"], WEIGHT[0])


@pytest.mark.parametrize(
    ("placement", "saved_by", "message"),
    [
        (Partial(), lambda rank: (WEIGHT, WEIGHT[0]), "Only FSDP's own sharding"),
        (Shard(0), lambda rank: (WEIGHT[:3], WEIGHT[0]), r"the shape \[6, 3\], not \[5, 3\]"),
        (Shard(0), lambda rank: (WEIGHT.chunk(2)[rank], WEIGHT[rank]), "buffer .* differs between the ranks"),
    ],
)
def test_parts_that_do_not_make_one_tensor_are_refused(tmp_path, placement, saved_by, message):
    save_shards(tmp_path, (2,), [placement], saved_by)
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path)


def test_a_shard_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save_shards(tmp_path, (1,), [Shard(0)], lambda rank: (WEIGHT, Payload()))
    with pytest.raises(InputError, match="could run code"):
        read_weights(tmp_path)
    assert not (tmp_path / "ran").exists()
