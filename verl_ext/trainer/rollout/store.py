"""Reading and changing a batch, whose fields lie in verl's store (TransferQueue)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta, async_kv_batch_put
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from ragen_tasks.utils.batcher import Batcher
from verl_ext.trainer import compat


def group_of(key: str) -> str:
    """What the keys of an instance's rollouts share. A key is `<uid>_<rollout>_<output>`."""
    return key.rsplit("_", 2)[0]


def read_fields(partition_id: str, keys: Sequence[str], fields: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each key, in order, its value of each field."""
    if not keys:
        return {}
    data = tq.kv_batch_get(keys=list(keys), partition_id=partition_id, select_fields=list(fields))
    return dict(zip(keys, _rows(data), strict=True))


def read_padded(batch: KVBatchMeta, fields: Sequence[str]) -> list[torch.Tensor]:
    """Each field as one tensor, padded with 0 on the right."""
    data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))
    padded = data.to_padded_tensor()
    return [padded[field] for field in fields]


def write_tensors(partition_id: str, keys: Sequence[str], columns: Mapping[str, list[torch.Tensor]]) -> KVBatchMeta:
    """Store fields, each with one tensor a key. Gives the batch of those keys."""
    nested = {field: torch.nested.as_nested_tensor(column, layout=torch.jagged) for field, column in columns.items()}
    return tq.kv_batch_put(keys=list(keys), partition_id=partition_id, fields=TensorDict(nested, batch_size=len(keys)))


def narrowed(batch: KVBatchMeta, keys: Sequence[str]) -> KVBatchMeta:
    """These keys, in this order. The others leave the store now: verl clears only those that reach a step's end."""
    tags = dict(zip(batch.keys, batch.tags, strict=True))
    if dropped := list(tags.keys() - keys):
        tq.kv_clear(dropped, batch.partition_id)
    return KVBatchMeta(
        partition_id=batch.partition_id, keys=list(keys), tags=[tags[key] for key in keys], extra_info=batch.extra_info
    )


def with_info(batch: KVBatchMeta, info: dict[str, Any]) -> KVBatchMeta:
    """The batch, with more options for the workers that get it."""
    return replace(batch, extra_info={**batch.extra_info, **info})


class _Put(NamedTuple):
    keys: list[str]
    partition_id: str
    fields: TensorDict
    tags: list[dict[str, Any]]


@cache
def batch_this_workers_rows() -> None:
    """From now on, this process stores the episodes that end within 5 ms of each other together.

    verl stores each by itself, in three round trips, which cost more than a small model's episode.
    """
    batcher = Batcher(_store, max_size=1024, patience=0.005)

    @wraps(async_kv_batch_put)
    async def put(**arguments: Any) -> None:
        await batcher.submit(_Put(**arguments))

    compat.store_with(put)


async def _store(puts: list[_Put]) -> list[None]:
    alike = defaultdict(list)  # a failed episode has fewer fields
    for put in puts:
        alike[put.partition_id, frozenset(put.fields.keys())].append(put)
    for (partition_id, _), own in alike.items():
        await async_kv_batch_put(
            keys=[key for put in own for key in put.keys],
            partition_id=partition_id,
            fields=list_of_dict_to_tensordict([row for put in own for row in _rows(put.fields)]),
            tags=[tag for put in own for tag in put.tags],
        )
    return [None] * len(puts)


def _rows(fields: TensorDict) -> list[dict[str, Any]]:
    columns = {name: x.unbind() if isinstance(x, torch.Tensor) else x.tolist() for name, x in fields.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
