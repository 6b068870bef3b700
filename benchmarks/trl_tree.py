"""TRL's tree packing, as its `AsyncGRPOTrainer` sets it up, for pop_mask.py to time. It needs a GPU."""

from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import torch
from trl.trainer import async_grpo_trainer as trl

#: TRL fetches FlashAttention-3 from the Hub by `kernels`. Without that package it gets the flash kernel that we use.
ATTENTION_KERNEL = "FlashAttention-3" if find_spec("kernels") else "torch's flash attention"


def prepare(model):
    trl.register_tree_attention()
    model.set_attn_implementation(trl.TREE_ATTENTION)
    if "linear_attention" in getattr(model.config, "layer_types", ()):
        assert trl.patch_tree_ops(model, "linear_attention"), "TRL needs transformers 5.15 for this model"
    if not find_spec("kernels"):
        trl._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=_torch_flash)


def _torch_flash(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size):
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return torch.ops.aten._flash_attention_forward(q, k, v, *sequences, 0.0, causal, False, scale=softmax_scale)[0]


def passes(segments, budget, device):
    """Each pass's inputs, the places that predict its trained tokens, and those tokens."""
    rows = [trl.TreeRow()]
    for ids, trained in segments:
        blank = np.zeros(len(ids), dtype=np.int64)
        sample = {"input_ids": ids, "completion_mask": trained, "group_id": 0, "advantage": 0.0, "old_log_probs": blank}
        sample |= {"sampling_mask": blank[:0], "sampling_mask_counts": blank}
        sample |= dict.fromkeys(("sampler_ids", "sampler_log_probs"), np.zeros((len(ids), 0)))
        if rows[-1].samples and not rows[-1].fits(sample, budget):
            rows.append(trl.TreeRow())
        rows[-1].add(sample)
    for row in rows:
        packed = {name: tensor[None].to(device) for name, tensor in row.pack().items()}
        inputs = {name: packed[name] for name in ("input_ids", "position_ids")} | trl.unpad_tree(packed)
        picks = packed["token_index"][0]
        yield inputs, picks, packed["shift_labels"][0, picks]
