"""Each attention kernel against the mask written out. With no GPU, torch's CUDA flash operators are played."""

import json
import runpy
import warnings
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import ROOT
from support.calls import random_calls, trees
from support.families import family_model
from verl_ext.popmask import pack
from verl_ext.popmask.kernels import blocks, choice, sdpa, varlen
from verl_ext.popmask.plan import Plan

FLASH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = 0.3
WINDOWS = st.none() | st.integers(1, 12)


def written_out(depths, window):
    """Token i sees j when j <= i and every position after j, up to i, is greater than j's."""
    later = torch.ones(len(depths), len(depths), dtype=torch.bool).tril(-1)
    sees = ((later & (depths[:, None] <= depths)).cumsum(0) == 0) & ~later.T
    return sees if window is None else sees & (depths[:, None] - depths < window)


def masked(query, key, value, sinks, sees):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = (torch.einsum("ihd,jhd->hij", query, key) * SCALE).masked_fill(~sees, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., : len(key)], value)


def assert_exact(kernel, depths, window, has_sinks=False, dtype=torch.float32, tolerance=1e-4, device="cpu"):
    torch.manual_seed(0)
    *inputs, d_output = (torch.randn(len(depths), heads, 8).to(device, dtype) for heads in (4, 2, 2, 4))
    inputs += [torch.randn(4).to(device, dtype)] * has_sinks

    def results(attend, dtype, *arguments):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves[:3], leaves[3] if has_sinks else None, *arguments)
        return [output, *torch.autograd.grad(output, leaves, d_output.to(dtype))]

    actual = results(kernel, dtype, Plan(depths[None].to(device), 1), window, SCALE)
    expected = results(masked, torch.float64, written_out(depths, window).to(device))
    assert {tensor.dtype for tensor in actual} == {dtype}
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


class PlayedFlash:
    """The two CUDA operators on the CPU, as flash-attention documents them, with the conditions that they check."""

    bottom_right = True

    def scores(self, q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, window_size_left, window_size_right):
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
        return (torch.einsum("ihd,jhd->hij", q.float(), key) * scale).masked_fill(~sees, -torch.inf), key, value

    def forward(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        scores, _, value = self.scores(q, k, v, cu_q, cu_k, max_q, max_k, causal, **options)
        output = torch.einsum("hij,jhd->ihd", scores.softmax(-1), value).to(q.dtype)
        return output, scores.float().logsumexp(-1), *(torch.empty(0) for _ in range(3))

    def backward(self, d_out, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, **options):
        assert lse.is_contiguous() and lse.dtype == torch.float32
        scores, key, value = self.scores(q, k, v, cu_q, cu_k, max_q, max_k, causal, **options)
        weights, d_weights = (scores - lse[..., None]).exp(), torch.einsum("ihd,jhd->hij", d_out.float(), value)
        d_scores = weights * (d_weights - (d_out.float() * out).sum(2).T[..., None]) * options["scale"]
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
    choice._attention_is_sound.cache_clear()
    monkeypatch.setattr(choice, "_failed", set())
    yield lambda name: monkeypatch.setenv(choice.KERNEL_VARIABLE, name)
    choice._attention_is_sound.cache_clear()


@pytest.mark.parametrize("module", [sdpa, blocks])
@settings(max_examples=50)
@given(trees(), WINDOWS, st.booleans(), st.integers(1, 20))
def test_cpu_kernels_are_the_mask(module, depths, window, has_sinks, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "BLOCK" if module is blocks else "QUERY_BLOCK", block)
        assert_exact(module.attend, depths, window, has_sinks)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_a_block_may_hide_more_keys_than_the_flash_kernel_takes_at_once(dtype, tolerance):
    depths = torch.cat([torch.arange(4 * blocks.BLOCK), torch.arange(600, 610), torch.arange(10)])
    assert_exact(blocks.attend, depths, None, False, dtype, tolerance)


def test_the_cpu_kernel_keeps_nothing_that_grows_with_the_context():
    def kept_bytes(prompt):
        """For 2,000 tokens, in a prompt and branches of 100."""
        depths = torch.cat([torch.arange(prompt), *[torch.arange(prompt, prompt + 100)] * (20 - prompt // 100)])
        sizes, inputs = [], [torch.zeros(2000, 2, 8, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            choice.attention_for(*inputs, False)(*inputs, None, Plan(depths[None], 1), None, None)
        return sum(sizes)

    assert kept_bytes(100) == kept_bytes(1000)


@settings(max_examples=40)
@given(trees(), WINDOWS, st.booleans(), st.sampled_from([20, varlen.KEYS_AT_ONCE]))
def test_varlen_calls_torch_as_its_flash_kernel_needs(flash, depths, window, has_sinks, keys_at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "KEYS_AT_ONCE", keys_at_once)
        assert_exact(varlen.attend, depths, window, has_sinks, torch.float16, 0.02, FLASH_DEVICE)


@pytest.mark.parametrize("module", [sdpa, varlen])
def test_a_prompts_gradient_is_not_rounded_at_every_chain(flash, module):
    depths = torch.tensor([[0] + [1] * 600], device=FLASH_DEVICE)
    value = torch.ones(601, 1, 8, dtype=torch.bfloat16, device=FLASH_DEVICE, requires_grad=True)
    module.attend(*[0 * value.detach()] * 2, value, None, Plan(depths, 1), None, SCALE).sum().backward()
    assert value.grad[0, 0, 0] == 300  # 1 + 600 x 0.5, rounded once. Adding halves, bf16 stops at 128


def logits(dtype=torch.float32, **config):
    row, model = pack(random_calls(0)), family_model("qwen3", "pop_mask", **config)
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
    assert choice._attention_is_sound.cache_info().misses == 1 and not choice.failed_kernels()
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
        assert choice.attention_for(*torch.zeros(3, 5, 2, 8), windowed=True) is blocks.attend


def test_dropout_is_not_lost():
    assert (logits(attention_dropout=0.5) - logits()).abs().max() > 0.1


def test_an_unknown_kernel_is_refused(ask_for):
    ask_for("flash")
    with pytest.raises(ValueError, match="VERL_EXT_POP_MASK_KERNEL is 'flash'"):
        logits()


@pytest.mark.parametrize("sound", [True, False])
def test_the_gpu_benchmark_runs_and_fails_for_a_wrong_kernel(flash, ask_for, monkeypatch, tmp_path, sound):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(ROOT / "benchmarks/pop_mask.py")
    monkeypatch.setitem(benchmark["SHAPES"], "tiny", ("qwen2", 1024, 16, 16, 1, 2, 1, 8))
    benchmark["CHECKED"][:] = episodes = [benchmark["episode"](3, summary_every=1, read=10)]
    benchmark["WORK"]["short"] = episodes, 900
    ask_for("varlen")
    monkeypatch.setattr(flash, "bottom_right", sound)
    options = ["--shapes", "tiny", "--work", "short", "--repeats", "1", "--out", str(tmp_path / "figures.json")]
    monkeypatch.setattr("sys.argv", ["pop_mask.py", *options])
    with pytest.raises(SystemExit) as end, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        benchmark["main"]()
    assert end.value.code == (not sound)
    checked, timed = json.loads((tmp_path / "figures.json").read_text())["tables"]
    assert checked["errors"]["split tree"]["exact"]
    assert timed["ways"]["separate"]["passes"] == [710, 770, 830] and timed["ways"]["tree"]["passes"] == [878, 829]
