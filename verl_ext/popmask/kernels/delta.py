"""The gated delta rule on a tree. Each piece starts from its parent's final state, and autograd does the rest.

Inputs are the query, key, value, log-decay and beta, each of shape (tokens, heads, ...).
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from verl_ext.popmask.plan import Plan

#: transformers' `torch_chunk_gated_delta_rule`, or FLA's `chunk_gated_delta_rule`, with its options bound.
Rule = Callable[..., tuple[Tensor, Tensor]]

#: For the rule in torch, whose backward pass is quadratic in the chunks of a call and cubic in their size.
LONGEST_PIECE, _CHUNK = 512, 32


def piece_by_piece(rule: Rule, inputs: Sequence[Tensor], plan: Plan) -> Tensor:
    """The portable way. Pieces of one level and of about one length share a call; padding changes no state."""
    offsets, parents = plan.once(_pieces, LONGEST_PIECE)
    lengths, levels = np.diff(offsets).tolist(), _levels(range(len(parents)), parents)
    batches = defaultdict(list)
    for piece, length in enumerate(lengths):
        batches[levels[piece], (length - 1) // (2 * _CHUNK)].append(piece)
    parts, outputs = [tensor.split(lengths) for tensor in inputs], {}
    states: dict[int, Tensor] = {}
    for (level, _), batch in sorted(batches.items()):
        longest = max(lengths[piece] for piece in batch)
        padded = [torch.stack([_padded(own[piece], longest) for piece in batch]) for own in parts]
        before = torch.stack([states[parents[piece]] for piece in batch]) if level else None
        output, after = rule(*padded, initial_state=before, output_final_state=True, chunk_size=_CHUNK)
        for piece, own, state in zip(batch, output.unbind(), after.unbind(), strict=True):
            outputs[piece], states[piece] = own[: lengths[piece]], state
    return torch.cat([outputs[piece] for piece in range(len(parents))])


def _padded(tensor: Tensor, length: int) -> Tensor:
    return tensor if len(tensor) == length else pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, length - len(tensor)))


def in_two_calls(rule: Rule, inputs: Sequence[Tensor], plan: Plan) -> Tensor:
    """For FLA's kernels. A call for each level of the tree would leave the GPU waiting for their launches.

    A piece takes a state S to M S + B. With values widened by zeros and a state of [0, I], its final state is
    [B, M]. So one call gives both for every piece that has children, small products pass the states down the tree,
    and a second call runs all chains from theirs.
    """
    schedule, states = plan.once(_Schedule), None
    if schedule.levels:
        key, value, decay, beta = (tensor.index_select(0, schedule.tokens)[None] for tensor in inputs[1:])
        heads, key_width, value_width = value.shape[2], key.shape[3], value.shape[3]
        start = pad(torch.eye(key_width, device=key.device), (value_width, 0)).repeat(sum(schedule.levels), heads, 1, 1)
        widened = key, key, pad(value, (0, key_width)), decay, beta
        _, maps = rule(*widened, initial_state=start, output_final_state=True, **schedule.of_pieces)
        states = _PassDown.apply(*maps.split([value_width, key_width], dim=3), schedule)
    return rule(*(tensor[None] for tensor in inputs), initial_state=states, **schedule.of_chains)[0].squeeze(0)


class _PassDown(torch.autograd.Function):
    """Each chain's first state. S[0] = 0, and S[i + 1] = M[i] S[parents[i]] + B[i], in place and a level at a time."""

    @staticmethod
    def forward(ctx: Any, added: Tensor, kept: Tensor, schedule: "_Schedule") -> Tensor:
        states = pad(added, (0, 0, 0, 0, 0, 0, 1, 0))
        for own, matrices, parents in schedule.below_the_roots(states[1:], kept):
            own.baddbmm_(matrices, states.index_select(0, parents).flatten(0, 1))
        ctx.save_for_backward(kept, states)
        ctx.schedule = schedule
        return states.index_select(0, schedule.sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_first: Tensor) -> tuple[Tensor, Tensor, None]:
        (kept, states), schedule = ctx.saved_tensors, ctx.schedule
        d_states = torch.zeros_like(states).index_add_(0, schedule.sources, d_first)
        with torch.autocast(states.device.type, enabled=False):
            for d_own, matrices, parents in reversed(schedule.below_the_roots(d_states[1:], kept.mT)):
                d_states.index_add_(0, parents, matrices.bmm(d_own).view(-1, *states.shape[1:]))
            return d_states[1:], d_states[1:] @ states.index_select(0, schedule.parents).mT, None


class _Pieces(NamedTuple):
    """The chains, cut after each token that a branch starts from."""

    offsets: np.ndarray
    parents: list[int]  # -1 for a root


def _pieces(plan: Plan, longest: int | None = None) -> _Pieces:
    firsts = np.array([chain.start for chain in plan.chains])
    starts = np.union1d(firsts, plan.parents[firsts] + 1)
    if longest:
        starts = np.concatenate([np.arange(*own, longest) for own in pairwise([*starts, len(plan.depths)])])
    parents = np.searchsorted(starts, plan.parents[starts], side="right") - 1
    return _Pieces(np.append(starts, len(plan.depths)), parents.tolist())


def _levels(pieces: Iterable[int], parents: list[int]) -> dict[int, int]:
    """How many ancestors each has. Parents must come before their children."""
    levels = {-1: -1}
    for piece in pieces:
        levels[piece] = levels[parents[piece]] + 1
    return levels


class _Schedule:
    """The indices of `in_two_calls`. Its first call takes the pieces that have children, level by level."""

    def __init__(self, plan: Plan) -> None:
        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(np.array(values, dtype=np.int64), device=plan.device)

        def sequences(offsets: list[int]) -> dict[str, Tensor]:
            return {"cu_seqlens": tensor(offsets), "cu_seqlens_cpu": torch.tensor(offsets)}

        offsets, parents = plan.once(_pieces)
        levels = _levels(sorted(set(parents) - {-1}), parents)
        places = {piece: place for place, piece in enumerate(sorted(levels, key=levels.__getitem__))}
        inner, firsts = list(places)[1:], [chain.start for chain in plan.chains]

        self.levels = list(Counter(levels[piece] for piece in inner).values())  # how many pieces each has
        self.parents = tensor([places[parents[piece]] for piece in inner])
        self.sources = tensor([places[parents[piece]] for piece in np.searchsorted(offsets, firsts)])
        self.tokens = tensor(np.concatenate([[], *(np.arange(*offsets[piece : piece + 2]) for piece in inner)]))
        self.of_pieces = sequences([0, *np.diff(offsets)[inner].cumsum().tolist()])
        self.of_chains = sequences([*firsts, len(plan.depths)])

    def below_the_roots(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """For each level but the first: its part of each tensor, with pieces and heads as one, and its parents."""
        parts = (tensor.flatten(0, 1).split([count * tensor.shape[1] for count in self.levels]) for tensor in tensors)
        return list(zip(*parts, self.parents.split(self.levels), strict=True))[1:]
