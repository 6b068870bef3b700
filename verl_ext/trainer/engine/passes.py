"""Scheduling a rank's forward passes, so that none is over the token budget and the update is the unsplit one.

A micro-batch is what the loss is defined on: verl's fixed number of sequences, or else the rank's whole mini-batch.
Its tokens with loss are dealt to passes. Each pass takes the gradient of the loss through its own outputs, with the
others held fixed, and those gradients sum to the whole. Where a token's gradient depends on outputs that a later pass
computes, that pass first runs once without gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.trainer.distillation.losses import distillation_ppo_loss
from verl.utils.device import get_device_name
from verl.utils.metric import AggregationType, Metric
from verl.utils.tensordict_utils import get_non_tensor_data, index_select_tensor_dict
from verl.workers.utils.losses import ppo_loss, value_loss

from verl_ext.popmask.kernels.choice import failed_kernels
from verl_ext.popmask.layouts import cut

_TOKENWISE = {"vanilla", "gpg", "cispo", "sapo", "dppo_tv", "dppo_kl", "dro"}
#: These read a sequence's importance ratio, which in an on-policy update is 1 whatever the outputs.
_BY_SEQUENCE_RATIO = {"gspo", "geo_mean"}
_SUMS_ROWS = _TOKENWISE | {"gspo"}
#: A key of a batch's `extra_info`: sequences without advantage add nothing to the gradient.
SKIP_ZERO_ADVANTAGE = "verl_ext_skip_zero_advantage"
_COUNTS = ("tokens_computed", "tokens_backward", "tokens_separate")
_LARGEST = "max_pass_tokens"  # verl takes the largest over updates of a metric with "max" in its name
_FALLBACK = "kernel_fallback"


class Reach(NamedTuple):
    """What is known of a loss. Of one that is not verl's own, nothing is."""

    is_tokenwise: bool = False  # an output's gradient depends on no other output
    sums_rows: bool = False  # the loss of a micro-batch is the sum of those of its sequences


def distilling_loss(data: TensorDict, **arguments: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    """verl's, which raises on a micro-batch of padding alone, and on importance weights that are not padded."""
    data, has_tokens = data.clone(recurse=False), bool(data["response_mask"].values().any())
    if not has_tokens:
        data["response_mask"] = torch.ones_like(data["response_mask"])
    if "rollout_is_weights" in data:
        data["rollout_is_weights"] = data["rollout_is_weights"].to_padded_tensor(0.0)
    loss, metrics = distillation_ppo_loss(data=data, **arguments)
    return has_tokens * loss, metrics


def reach_of(loss_function: Callable[..., Any], on_policy: bool) -> Reach:
    """verl's workers bind their config to one of its loss functions. A teacher adds a term for each token."""
    if not isinstance(loss_function, partial) or loss_function.func not in (ppo_loss, value_loss, distilling_loss):
        return Reach()
    config = loss_function.keywords["config"]
    mode = "vanilla" if loss_function.func is value_loss else config.policy_loss.loss_mode
    is_tokenwise = mode in _TOKENWISE or (on_policy and mode in _BY_SEQUENCE_RATIO)
    # Without a factor, this aggregation divides by the longest response of the micro-batch.
    divides_by_longest = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
    return Reach(is_tokenwise, mode in _SUMS_ROWS and not divides_by_longest)


@dataclass
class MicroBatch:
    """Packed sequences laid end to end, and the outputs that passes have given so far."""

    data: TensorDict
    ids: np.ndarray
    depths: np.ndarray
    offsets: np.ndarray  # where each sequence starts, and the last one ends
    wanted: np.ndarray  # the tokens whose next one has loss
    _outputs: dict[str, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: TensorDict, pops: bool) -> "MicroBatch":
        (ids, offsets), (depths, depth_offsets), (has_loss, loss_offsets) = (
            (batch[name].values().cpu().long().numpy(), batch[name].offsets().cpu().numpy())
            for name in ("input_ids", "depths", "loss_mask")
        )
        if not pops:
            depths = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets))
        elif not np.array_equal(depth_offsets, offsets) or depths[offsets[:-1]].any():
            raise RuntimeError("The depths of a batch do not line up with its tokens.")
        # verl's loss mask covers the response, which is the end of a sequence.
        places = np.arange(len(has_loss)) + np.repeat(offsets[1:] - loss_offsets[1:], np.diff(loss_offsets))
        wanted = places[has_loss != 0] - 1
        if (depths[wanted + 1] != depths[wanted] + 1).any():
            raise RuntimeError("A token with loss does not follow its parent. Build sequences with `pack`.")
        return cls(batch, ids, depths, offsets, wanted)

    def rows_of(self, tokens: np.ndarray) -> np.ndarray:
        """The sequence that each token is in."""
        return np.searchsorted(self.offsets, tokens, side="right") - 1

    def separate_tokens(self) -> int:
        """What one sequence for each path from a root to a leaf would hold."""
        is_leaf = np.append(np.diff(self.depths) != 1, True)
        return int((self.depths[is_leaf] + 1).sum())

    def record(self, work: "Pass", own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Keep a pass's outputs. Gives all that are known of its sequences, with gradients through its own."""
        device = next(iter(own.values())).device
        tokens = np.concatenate([np.arange(self.offsets[row], self.offsets[row + 1]) for row in work.rows])
        offsets = np.append(0, np.diff(self.offsets)[work.rows].cumsum())
        arrays = work.wanted, tokens, np.searchsorted(tokens, work.wanted), offsets
        wanted, in_rows, places, bounds = (torch.from_numpy(array).to(device) for array in arrays)
        nested = {}
        for name, values in own.items():
            if name not in self._outputs:
                self._outputs[name] = values.new_zeros(len(self.ids))
            if work.kind is not PassKind.FILLER:
                self._outputs[name][wanted] = values.detach()
            known = self._outputs[name][in_rows].index_put((places,), values)
            nested[name] = torch.nested.nested_tensor_from_jagged(known, bounds)
        return nested

    def outputs(self) -> dict[str, torch.Tensor]:
        """After all passes: one entry a token, which is 0 except before a token that has loss."""
        return {
            name: torch.nested.nested_tensor_from_jagged(values, torch.from_numpy(self.offsets).to(values.device))
            for name, values in self._outputs.items()
        }


class PassKind(Enum):
    OUTPUTS = auto()  # a pass for its outputs alone
    LOSS = auto()  # one that takes its share of the loss's gradient
    FILLER = auto()  # one of a single token, since all ranks must make each pass together


class Pass(NamedTuple):
    micro_batch: MicroBatch
    wanted: np.ndarray  # the tokens whose outputs it computes
    rows: np.ndarray  # the sequences that its loss is taken over
    kind: PassKind
    has_backward: bool


def micro_batches_of(data: TensorDict, pops: bool) -> list[MicroBatch]:
    if get_non_tensor_data(data, "use_dynamic_bsz", True):
        return [MicroBatch.of(data, pops)]
    runs = torch.arange(len(data)).split(data["micro_batch_size_per_gpu"])
    return [MicroBatch.of(index_select_tensor_dict(data, rows), pops) for rows in runs]


def schedule(
    micro_batches: list[MicroBatch], budget: int, replays: bool, reach: Reach | None, ranks: Any
) -> list[Pass]:
    """The passes in order, equally many of each sort on all `ranks`. `reach` is None if there is no backward pass.

    Those without a backward pass go first, since gradients are reduced in the last one.
    """
    forward: list[Pass] = []
    idle: list[Pass] = []
    trained: list[Pass] = []
    for batch in micro_batches:
        # A micro-batch of padding has no loss, but its outputs need their names and dtypes.
        wanted = batch.wanted if len(batch.wanted) else np.array([0])
        is_idle = _zero_advantage(batch.data)[batch.rows_of(wanted)]
        met = np.zeros(len(batch.data), dtype=bool)
        for own, passes in ((wanted[is_idle], idle), (wanted[~is_idle], trained)):
            for part in cut(batch.ids, batch.depths, own, budget, replays):
                rows = np.arange(len(met)) if reach and not reach.sums_rows else np.unique(batch.rows_of(own[part]))
                work = Pass(batch, own[part], rows, PassKind.LOSS, has_backward=True)
                if reach is None or (passes is trained and not reach.is_tokenwise and met[rows].any()):
                    forward.append(_without_backward(work))
                if reach is not None:
                    passes.append(work)
                met[rows] = True
    [skipped] = _agreed(dist.ReduceOp.MIN, ranks, len(idle))
    forward, trained = forward + list(map(_without_backward, idle[:skipped])), idle[skipped:] + trained
    # With no backward pass at all, no weight would have a gradient, and the optimizer would not take its step.
    counts = _agreed(dist.ReduceOp.MAX, ranks, len(forward), max(len(trained), reach is not None))
    scheduled = []
    for passes, count, has_backward in zip((forward, trained), counts, (False, True), strict=True):
        filler = Pass(micro_batches[0], np.array([0]), np.array([0]), PassKind.FILLER, has_backward)
        scheduled += [filler] * (count - len(passes)) + passes
    return scheduled


def _without_backward(work: Pass) -> Pass:
    return work._replace(
        rows=np.unique(work.micro_batch.rows_of(work.wanted)), kind=PassKind.OUTPUTS, has_backward=False
    )


def _zero_advantage(data: TensorDict) -> np.ndarray:
    """For each sequence, whether its backward pass may be left out."""
    if not get_non_tensor_data(data, SKIP_ZERO_ADVANTAGE, False):
        return np.zeros(len(data), dtype=bool)
    pairs = zip(data["advantages"].unbind(), data["loss_mask"].unbind(), strict=True)
    return np.array([not advantages[mask != 0].any() for advantages, mask in pairs])


def _agreed(operation: Any, ranks: Any, *counts: int) -> list[int]:
    tensor = torch.tensor(counts, dtype=torch.long, device=get_device_name())
    dist.all_reduce(tensor, op=operation, group=ranks)
    return tensor.tolist()


def pass_metrics(passes: Sequence[tuple[int, bool]], separate: int, ranks: int) -> dict[str, Metric]:
    """A rank's share of an update, from each pass's tokens and whether it had a backward pass.

    verl takes the mean of a sum over the `ranks`.
    """
    sizes = [tokens for tokens, _ in passes]
    counts = sum(sizes), sum(tokens for tokens, has_backward in passes if has_backward), separate
    metrics = {name: Metric(AggregationType.SUM, count * ranks) for name, count in zip(_COUNTS, counts, strict=True)}
    largest = {_LARGEST: max(sizes), _FALLBACK: int(bool(failed_kernels()))}
    return metrics | Metric.from_dict(largest, AggregationType.MAX)


def work_metrics(metrics: dict[str, Any], updates: int) -> dict[str, float]:
    """The step's figures, which are taken out of verl's `metrics`. There the counts are means over the `updates`."""
    return {
        **{f"ext/{name}": round(metrics.pop(f"actor/{name}") * updates) for name in _COUNTS},
        "ext/largest_pass_tokens": int(metrics.pop(f"actor/{_LARGEST}")),
        f"ext/{_FALLBACK}": int(metrics.pop(f"actor/{_FALLBACK}") > 0),
    }
