"""Storing the rows of episodes that end together in one request.

verl stores each row by itself, in three round trips to TransferQueue, which cost more than a small model's episode.
"""

from collections import defaultdict
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from transfer_queue import async_kv_batch_put
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from ragen_tasks.utils.batcher import Batcher
from verl_ext.trainer import compat


class _Put(NamedTuple):
    keys: list[str]
    partition_id: str
    fields: TensorDict
    tags: list[dict[str, Any]]


@cache
def batch_this_workers_rows() -> None:
    """From now on, this process stores the episodes that end within 5 ms of each other together."""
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
