"""A GPU kernel: FlexAttention over the row as it stands, skipping the blocks that the mask hides."""

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from verl_ext.popmask.plan import Plan

BLOCK = 128

_compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, window: int | None, scale: float | None
) -> torch.Tensor:
    mask = plan.once(block_mask, window)
    padding = (0, 0, 0, 0, 0, mask.shape[-1] - len(query))
    q, k, v = (pad(tensor, padding).transpose(0, 1)[None] for tensor in (query, key, value))
    # Each length is compiled with and without gradients, which is more than the 8 versions that torch allows.
    with torch._dynamo.config.patch(recompile_limit=128):
        output = _compiled(q, k, v, block_mask=mask, scale=scale, enable_gqa=key.shape[1] != query.shape[1])
    return output.squeeze(0).transpose(0, 1)[: len(query)]


def block_mask(plan: Plan, window: int | None) -> BlockMask:
    """The mask, padded to a power of two so that few lengths are compiled. Padding sees only itself.

    Blocks are told apart by their least and greatest ends and depths. `create_block_mask` would visit every cell.
    """
    length = max(2 * BLOCK, 1 << (len(plan.depths) - 1).bit_length())
    ends = np.concatenate([plan.ends, np.arange(len(plan.ends), length) + 1]).reshape(-1, BLOCK)
    depths = np.pad(plan.depths, (0, length - len(plan.depths))).reshape(-1, BLOCK)
    starts = np.arange(0, length, BLOCK)
    some = (starts <= starts[:, None]) & (starts[:, None] < ends.max(1))  # a row for each block of queries
    full = (starts < starts[:, None]) & (starts[:, None] + BLOCK <= ends.min(1))
    if window is not None:
        some &= depths.min(1)[:, None] - depths.max(1) < window
        full &= depths.max(1)[:, None] - depths.min(1) < window

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.int32, device=plan.device)

    def listed(blocks: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return tensor(blocks.sum(1)[None, None]), tensor(np.argsort(~blocks, axis=1, kind="stable")[None, None])

    end, depth = tensor(ends.flatten()), tensor(depths.flatten())

    def sees(row: torch.Tensor, head: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        is_ancestor = (j <= i) & (i < end[j])
        return is_ancestor if window is None else is_ancestor & (depth[i] - depth[j] < window)

    return BlockMask.from_kv_blocks(*listed(some & ~full), *listed(full), BLOCK_SIZE=BLOCK, mask_mod=sees)
