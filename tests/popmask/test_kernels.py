"""Each kernel against the mask written out. With no GPU, the flash kernel under torch's `varlen_attn` is played."""

import json
import runpy
import warnings
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

from support import ROOT
from support.calls import random_calls
from support.tiny_model import tiny_model
from verl_ext.popmask import pack
from verl_ext.popmask.kernels import blocks, choice, flex, sdpa, varlen
from verl_ext.popmask.plan import Plan

SCALE = 0.3
WINDOWS = st.none() | st.integers(1, 12)


@st.composite
def trees(draw, longest=12):
    depths = []
    for _ in range(draw(st.integers(1, 7))):
        first = draw(st.integers(0, depths[-1] + 1 if depths else 0))
        depths += range(first, first + draw(st.integers(1, longest)))
    return torch.tensor(depths)


def written_out(depths, window):
    """Token i sees j when j <= i and every position after j, up to i, is greater than j's."""
    later = torch.ones(len(depths), len(depths), dtype=torch.bool).tril(-1)
    sees = ((later & (depths[:, None] <= depths)).cumsum(0) == 0) & ~later.T
    return sees if window is None else sees & (depths[:, None] - depths < window)


def masked(query, key, value, sees, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("ihd,jhd->hij", query, key) * scale
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)


def assert_exact(kernel, depths, window, dtype=torch.float32, tolerance=1e-4, gradients=True):
    torch.manual_seed(0)
    *inputs, d_output = (torch.randn(len(depths), heads, 8).to(dtype) for heads in (4, 2, 2, 4))

    def results(attend, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_(gradients) for tensor in inputs]
        output = attend(*leaves)
        return [output, *(torch.autograd.grad(output, leaves, d_output.to(dtype)) if gradients else ())]

    actual = results(lambda *qkv: kernel(*qkv, Plan(depths[None], 1), window, SCALE), dtype)
    expected = results(lambda *qkv: masked(*qkv, written_out(depths, window), SCALE), torch.float64)
    assert {tensor.dtype for tensor in actual} == {dtype}
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


class PlayedFlash:
    """The two CUDA operators on the CPU, as flash-attention documents them, with the conditions that they check."""

    bottom_right = True

    def output(self, q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, window_size_left, window_size_right):
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
        assert all(tensor.dim() == 3 and tensor.stride(-1) == 1 for tensor in (q, k, v))
        for offsets, tensor, longest in ((cu_q, q, max_q), (cu_k, k, max_k)):
            assert offsets.dtype == torch.int32 and offsets.is_contiguous()
            assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(tensor), longest)
        sees = torch.zeros(len(q), len(k), dtype=torch.bool)
        for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
            behind = torch.arange(b - a)[:, None] + self.bottom_right * (d - c - b + a) - torch.arange(d - c)
            left, right = (max_k if n < 0 else n for n in (window_size_left, 0 if causal else window_size_right))
            sees[a:b, c:d] = (-right <= behind) & (behind <= left)
        key, value = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        weights = (torch.einsum("ihd,jhd->hij", q.float(), key) * scale).masked_fill(~sees, -torch.inf).softmax(-1)
        return weights, key, value

    def forward(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        weights, _, value = self.output(q, k, v, cu_q, cu_k, max_q, max_k, causal, **options)
        output = torch.einsum("hij,jhd->ihd", weights, value).to(q.dtype)
        return output, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))

    def backward(self, d_out, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, **options):
        weights, key, value = self.output(q, k, v, cu_q, cu_k, max_q, max_k, causal, **options)
        d_weights = torch.einsum("ihd,jhd->hij", d_out.float(), value)
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * options["scale"]
        d_k, d_v = (
            torch.einsum("hij,ihd->jhd", a, b.float()).unflatten(1, (k.shape[1], -1)).sum(2).to(k.dtype)
            for a, b in ((d_scores, q), (weights, d_out))
        )
        return torch.einsum("hij,jhd->ihd", d_scores, key).to(q.dtype), d_k, d_v


@pytest.fixture(scope="module")
def flash():
    played = PlayedFlash()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", played.forward, "CPU")
        library.impl("_flash_attention_backward", played.backward, "CPU")
        yield played


@pytest.fixture
def ask_for(monkeypatch):
    choice._tried.cache_clear()
    monkeypatch.setattr(choice, "_failed", set())
    yield lambda name: monkeypatch.setenv(choice.KERNEL_VARIABLE, name)
    choice._tried.cache_clear()


@pytest.mark.parametrize("module", [sdpa, blocks])
@settings(max_examples=50)
@given(trees(), WINDOWS, st.integers(1, 20))
def test_cpu_kernels_are_the_mask(module, depths, window, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "BLOCK" if module is blocks else "QUERY_BLOCK", block)
        assert_exact(module.attend, depths, window)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_a_block_may_hide_more_keys_than_the_flash_kernel_takes_at_once(dtype, tolerance):
    depths = torch.cat([torch.arange(4 * blocks.BLOCK), torch.arange(600, 610), torch.arange(10)])
    assert_exact(blocks.attend, depths, None, dtype, tolerance)


def test_the_cpu_kernel_keeps_nothing_that_grows_with_the_context():
    def kept_bytes(prompt):
        """For 2,000 tokens, in a prompt and branches of 100."""
        depths = torch.cat([torch.arange(prompt), *[torch.arange(prompt, prompt + 100)] * (20 - prompt // 100)])
        sizes, inputs = [], [torch.zeros(2000, 2, 8, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            choice.kernel_for(*inputs, False)(*inputs, Plan(depths[None], 1), None, None)
        return sum(sizes)

    assert kept_bytes(100) == kept_bytes(1000)


@settings(max_examples=40)
@given(trees(), WINDOWS, st.sampled_from([20, varlen.KEYS_AT_ONCE]))
def test_varlen_calls_torch_as_its_flash_kernel_needs(flash, depths, window, keys_at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "KEYS_AT_ONCE", keys_at_once)
        assert_exact(varlen.attend, depths, window, torch.float16, 0.01)


def test_a_prompts_gradient_is_not_rounded_at_every_chain():
    depths, keys = torch.tensor([0] + [1] * 600), torch.ones(601, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    sdpa.on_paths(keys, Plan(depths[None], 1)).sum().backward()
    assert keys.grad[0] == 600  # bf16 stops counting at 256


@settings(max_examples=50)
@given(trees(longest=20), WINDOWS)
def test_flex_lists_every_block_that_is_seen_and_skips_the_rule_only_where_all_is(depths, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", 4)
        mask = flex.block_mask(Plan(depths[None], 1), window)
    length = mask.shape[-1]
    expected = written_out(torch.cat([depths, depths.new_zeros(length - len(depths))]), window)
    rule = mask.mask_mod(None, None, torch.arange(length)[:, None], torch.arange(length))

    def cells(counts, indices):
        listed = torch.arange(length // 4) < counts[0, 0, :, None]
        return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed).kron(torch.ones(4, 4)).bool()

    partial, full = cells(mask.kv_num_blocks, mask.kv_indices), cells(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any()
    assert torch.equal((partial & rule) | full, expected)
    if window is None:  # then no block is listed in vain
        tiles = expected.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).sum((1, 3))
        assert torch.equal(full[::4, ::4], tiles == 16) and torch.equal((partial | full)[::4, ::4], tiles > 0)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_calls_torch_rightly(monkeypatch):
    monkeypatch.setattr(flex, "_compiled", flex_attention)  # the CPU has no backward, and compiles for a minute
    assert_exact(flex.attend, pack(random_calls(0)).position_ids, 7, gradients=False)


def logits(dtype=torch.float32, **config):
    row, model = pack(random_calls(0)), tiny_model("qwen3", "pop_mask", **config)
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        output = model(row.input_ids[None], position_ids=row.position_ids[None], use_cache=False).logits
    output.sum().backward()
    return output


@pytest.mark.parametrize("name", ["blocks", "varlen"])
def test_a_sound_kernel_passes_its_check_inside_a_checkpointed_pass_under_autocast(flash, ask_for, name):
    ask_for("sdpa")
    expected, chance = logits(torch.float16), torch.get_rng_state()
    ask_for(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        torch.testing.assert_close(logits(torch.float16), expected, atol=0.03, rtol=0)
    assert choice._tried.cache_info().misses == 1 and not choice.failed_kernels()
    assert torch.equal(torch.get_rng_state(), chance)


def test_a_kernel_with_wrong_values_gives_way_with_one_warning(flash, ask_for, monkeypatch):
    ask_for("sdpa")
    expected = logits(torch.bfloat16)
    ask_for("varlen")
    monkeypatch.setattr(flash, "bottom_right", False)
    with pytest.warns(RuntimeWarning, match="varlen kernel failed its check .* off by") as caught:
        assert torch.equal(logits(torch.bfloat16), expected)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert choice.failed_kernels() == {"varlen"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda q, k, v, *rest: sdpa.attend(q, k.detach() + 0 * k, v, *rest), "off by 100"),
        (lambda q, k, v, *rest: sdpa.attend(q, k, v, *rest) * torch.nan, "off by nan"),
        (varlen.attend, "AssertionError|NotImplementedError"),  # which takes no fp32
    ],
    ids=["gradient", "nan", "error"],
)
def test_so_does_one_with_wrong_gradients_or_an_error(ask_for, monkeypatch, fault, message):
    monkeypatch.setattr(blocks, "attend", fault)
    with pytest.warns(RuntimeWarning, match=message):
        assert logits().isfinite().all()


def test_the_check_runs_in_inference_mode(ask_for):
    with torch.inference_mode():
        assert choice.kernel_for(*torch.zeros(3, 5, 2, 8), windowed=True) is blocks.attend


def test_dropout_is_not_lost():
    assert (logits(attention_dropout=0.5) - logits()).abs().max() > 0.1


def test_an_unknown_kernel_is_refused(ask_for):
    ask_for("flash")
    with pytest.raises(ValueError, match="VERL_EXT_POP_MASK_KERNEL is 'flash'"):
        logits()


@pytest.mark.parametrize("sound", [True, False])
def test_the_gpu_benchmark_runs_and_fails_for_a_wrong_kernel(flash, ask_for, monkeypatch, capsys, tmp_path, sound):
    benchmark = runpy.run_path(ROOT / "benchmarks/pop_mask.py")
    benchmark["SHAPES"]["tiny"] = ("qwen2", 16, 16, 1, 2, 1)
    ask_for("auto")  # the benchmark changes the variable, and this restores it
    monkeypatch.setattr(flash, "bottom_right", sound)
    options = "--shapes tiny --dtype bfloat16 --checkpointing --kernels varlen --rounds 1 --plain-tokens 8 --repeats 1"
    monkeypatch.setattr("sys.argv", ["pop_mask.py", *options.split(), "--out", str(tmp_path / "figures.json")])
    with pytest.raises(SystemExit) as end:
        benchmark["main"]()
    printed = capsys.readouterr().out
    assert end.value.code == (not sound) == ("varlen FAILED" in printed)
    assert "dense mask: " in printed and ("replay, padding-free: " in printed) == sound
    checked, *timed = json.loads((tmp_path / "figures.json").read_text())["tables"]
    assert checked["errors"]["varlen"]["exact"] == sound and [table["rounds"] for table in timed] == [0, 1]
    if sound:
        assert all({"update_speed_up", "attention_speed_up"} <= table["ways"]["varlen"].keys() for table in timed)
