"""Dealing a batch to the ranks so that a group's rows, which share a prompt, stay together."""

from collections import Counter
from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from verl_ext.trainer.rollout.store import group_of


def mend_padding(batch: KVBatchMeta) -> None:
    """Give verl's padding sequences depths of their own. They copy the first episode's, though their tokens differ."""
    padding = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if tag.get("is_padding")}
    if padding:
        fields = list_of_dict_to_tensordict([{"depths": torch.arange(tag["seq_len"])} for tag in padding.values()])
        tq.kv_batch_put(keys=list(padding), partition_id=batch.partition_id, fields=fields)


def keep_groups_together(batch: KVBatchMeta, before: Sequence[str], ranks: int, metrics: dict[str, Any]) -> None:
    """Reorder a batch that verl has padded and balanced row by row. `before` holds its keys in their earlier order."""
    places = {key: place for place, key in enumerate(before)}
    rows = sorted(range(len(batch.keys)), key=lambda row: places.get(batch.keys[row], len(places)))  # padding last
    groups = [group_of(batch.keys[row]) for row in rows]
    lengths, prompts = ([batch.tags[row][name] for row in rows] for name in ("seq_len", "prompt_len"))
    shares = deal(groups, lengths, prompts, ranks)
    batch.reorder([rows[index] for share in shares for index in share])
    totals = [sum(lengths[index] for index in share) for share in shares]
    metrics.update({"global_seqlen/balanced_min": min(totals), "global_seqlen/balanced_max": max(totals)})


def deal(groups: Sequence[str], lengths: Sequence[int], prompts: Sequence[int], ranks: int) -> list[list[int]]:
    """Equally many rows for each rank, with a group's side by side, so that mini-batches keep them together too.

    Groups are dealt whole or in equal pieces, whichever leaves the busiest rank the fewest tokens to compute.
    """
    sizes = Counter(groups)
    largest = max(sizes.values())
    # Groups that lost an episode go last, where they do not shift the others out of their pieces.
    places = {group: place for place, group in enumerate(sorted(sizes, key=lambda group: sizes[group] < largest))}
    rows = sorted(range(len(groups)), key=lambda row: places[groups[row]])

    def tokens(share: list[int]) -> int:
        shared = {groups[row]: prompts[row] for row in share}
        return sum(lengths[row] - prompts[row] for row in share) + sum(shared.values())

    def in_pieces(size: int) -> list[list[int]]:
        pieces = [rows[start : start + size] for start in range(0, len(rows), size)]
        shares = get_seqlen_balanced_partitions(list(map(tokens, pieces)), ranks, equal_size=True)
        return [[row for piece in sorted(share) for row in pieces[piece]] for share in shares]

    whole = gcd(largest, len(rows) // ranks)
    choices = (in_pieces(size) for size in range(whole, 0, -1) if whole % size == 0)
    return min(choices, key=lambda shares: max(map(tokens, shares)))
