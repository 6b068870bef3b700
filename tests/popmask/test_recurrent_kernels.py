"""The convolution and the delta rule on a tree, against a walk from each token to its root. FLA's calls are played."""

import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize, silu
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from support.calls import random_calls, separate_log_probs, trees
from support.families import family_model
from verl_ext.popmask import guard, pack
from verl_ext.popmask.kernels import choice, convolution, delta
from verl_ext.popmask.plan import Plan


def path_to(token, depths):
    path = [token]
    while depths[path[0]]:
        path.insert(0, max(j for j in range(path[0]) if depths[j] < depths[path[0]]))
    return path


def assert_same_function(actual, expected, inputs):
    def results(function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, torch.arange(output.numel()).view(output.shape).sin())]

    torch.testing.assert_close(results(actual), results(expected), atol=1e-4, rtol=1e-4)


def played_rule(*inputs, initial_state, cu_seqlens, cu_seqlens_cpu, output_final_state=False, **options):
    """As FLA documents `chunk_gated_delta_rule` for sequences that are laid end to end."""
    assert torch.equal(cu_seqlens, cu_seqlens_cpu) and cu_seqlens[-1] == inputs[0].shape[1]
    assert initial_state is None or (len(initial_state), initial_state.dtype) == (len(cu_seqlens) - 1, torch.float32)
    results = [
        torch_chunk_gated_delta_rule(
            *(tensor[:, start:stop] for tensor in inputs),
            initial_state=None if initial_state is None else initial_state[number, None],
            output_final_state=True,
            **options,
        )
        for number, (start, stop) in enumerate(pairwise(cu_seqlens.tolist()))
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(states) if output_final_state else None


@given(trees(longest=5), st.integers(2, 4), st.booleans())
def test_a_convolution_reads_a_tokens_ancestors(depths, taps, activates):
    def expected(inputs, weight, bias):
        windows = (inputs[path_to(token, depths)[-taps:]] for token in range(len(depths)))
        output = torch.stack([(window * weight.T[-len(window) :]).sum(0) for window in windows]) + bias
        return silu(output) if activates else output

    torch.manual_seed(0)
    actual = partial(convolution.on_tree, convolution.by_torch, activates=activates, plan=Plan(depths[None], 1))
    assert_same_function(actual, expected, [torch.randn(len(depths), 3), torch.randn(3, taps), torch.randn(3)])


@pytest.mark.parametrize(
    ("way", "rule"), [(delta.piece_by_piece, torch_chunk_gated_delta_rule), (delta.in_two_calls, played_rule)]
)
@settings(max_examples=25)
@given(trees(longest=6))
def test_each_token_updates_its_parents_state(way, rule, depths):
    def expected(query, key, value, decay, beta):
        states = []
        for token, k in enumerate(normalize(key, dim=2)):
            state = states[path_to(token, depths)[-2]] if depths[token] else torch.zeros(2, 4, 3)
            state = state * decay[token].exp()[:, None, None]
            surprise = beta[token, :, None] * (value[token] - torch.einsum("hk,hkv->hv", k, state))
            states.append(state + k[:, :, None] * surprise[:, None])
        return torch.einsum("thk,thkv->thv", normalize(query, dim=2) / 2, torch.stack(states))

    def actual(*inputs):
        return way(partial(rule, chunk_size=4, use_qk_l2norm_in_kernel=True), inputs, Plan(depths[None], 1))

    torch.manual_seed(0)
    vectors = [torch.randn(len(depths), 2, width) for width in (4, 4, 3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta, "LONGEST_PIECE", 4)
        assert_same_function(actual, expected, [*vectors, torch.rand(len(depths), 2) / -5, torch.rand(len(depths), 2)])


@pytest.fixture
def fla(monkeypatch):
    def causal_conv1d(x, weight, bias, activation):
        return convolution.by_torch(x[0], weight, bias, activation == "silu")[None], None

    played = SimpleNamespace(chunk_gated_delta_rule=played_rule, causal_conv1d=causal_conv1d)
    for name in ("fla.ops.gated_delta_rule", "fla.modules.causal_conv1d"):
        monkeypatch.setitem(sys.modules, name, played)
    monkeypatch.setattr(choice, "_has_fla", lambda _: True)
    monkeypatch.setattr(choice, "_failed", set())
    monkeypatch.setattr(choice, "FLA_STRETCH", 2)
    yield played
    choice._fla_rule_is_sound.cache_clear()
    choice._fla_convolution_is_sound.cache_clear()


def refusing(*args, **kwargs):
    raise RuntimeError("Please upgrade Triton")


@pytest.mark.filterwarnings("ignore:The pop mask's FLA")
@pytest.mark.parametrize(
    ("name", "kernel", "failed"),
    [
        ("chunk_gated_delta_rule", played_rule, set()),
        ("chunk_gated_delta_rule", refusing, {"FLA delta rule"}),
        ("causal_conv1d", lambda x, *args, **kwargs: (x, None), {"FLA convolution"}),
    ],
)
def test_a_model_is_exact_on_flas_kernels_and_when_one_fails_its_check(fla, name, kernel, failed):
    setattr(fla, name, kernel)
    calls, model = random_calls(0), family_model("qwen3_5_text", "pop_mask")
    guard(model)
    ids, depths, sampled = pack(calls)
    log_probs = model(ids[None], position_ids=depths[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    expected = separate_log_probs(family_model("qwen3_5_text"), calls)
    torch.testing.assert_close(log_probs[sampled[1:], 0], expected, atol=1e-4, rtol=0)
    assert choice.failed_kernels() == failed
