"""Each family through the Python API, against one eager pass for each context. This needs no part of verl."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support.calls import random_calls, random_group, separate_log_probs
from support.families import family_config, family_model
from verl_ext.popmask import guard, guards, pack, recurrent
from verl_ext.popmask.exactness import Probe
from verl_ext.popmask.families import decoder_of, stock_attention
from verl_ext.popmask.kernels import blocks, convolution, delta
from verl_ext.popmask.layouts import cut, merged, picked_logits, replayed

OTHERS = {"gemma3", "gemma4_text", "deepseek_v3", "gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_vl"}
MASKED = sorted(guards.NARROWED_FAMILIES | recurrent.FAMILIES | OTHERS)
REPLAYED = ["gemma2", "phi3", "llama4_text", "mamba"]

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def packed_log_probs(model, calls):
    ids, depths, sampled = pack(calls)
    log_probs = model(ids[None], position_ids=depths[None]).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[sampled[1:], 0]


def with_gradients(model, log_probs):
    """A step of plain descent at a rate of 1 would change the weights by these gradients."""
    (log_probs * torch.linspace(-1, 1, len(log_probs))).mean().backward()
    return log_probs, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", MASKED)
def test_a_packed_sequence_equals_separate_passes_in_values_and_gradients(name, checkpointed, monkeypatch):
    calls, stock, masked = random_calls(int(checkpointed)), family_model(name), family_model(name, "pop_mask")
    guard(masked)
    if checkpointed:
        monkeypatch.setattr(blocks, "BLOCK", 5)
        masked.gradient_checkpointing_enable()
    # The stock model runs after the guard has changed its family's functions.
    expected = with_gradients(stock, separate_log_probs(stock, calls))
    assert_close(with_gradients(masked, packed_log_probs(masked, calls)), expected)


@pytest.mark.parametrize("name", MASKED + REPLAYED)
def test_so_does_a_group_that_is_split_into_passes_with_outputs_only_where_there_is_loss(name):
    episodes, stock, replays = random_group(0, size=2), family_model(name), name in REPLAYED
    model = family_model(name, stock_attention(stock.config) if replays else "pop_mask")
    if not replays:
        guard(model)
    model.gradient_checkpointing_enable()
    ids, depths, sampled = (torch.cat(column).numpy() for column in zip(*map(pack, episodes), strict=True))
    wanted, actual = sampled.nonzero()[0] - 1, torch.zeros(sampled.sum())
    parts = cut(ids, depths, wanted, 90, replays)
    for part in parts:  # all forward passes come before any backward pass, and none may change another
        logits = picked_logits(model, (replayed if replays else merged)(ids, depths, wanted[part]))
        actual[part] = logits.log_softmax(-1)[range(len(part)), ids[wanted[part] + 1]]
    assert len(parts) > 1
    expected = with_gradients(stock, torch.cat([separate_log_probs(stock, calls) for calls in episodes]))
    assert_close(with_gradients(model, actual), expected)


@pytest.mark.parametrize("name", sorted(guards.NARROWED_FAMILIES))
def test_the_last_layer_runs_only_where_there_is_loss(name):
    model, sizes = family_model(name, "pop_mask"), []
    guard(model)
    decoder_of(model).layers[-1].mlp.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[1]))
    ids, depths, sampled = (column.numpy() for column in pack(random_calls(1)))
    layout = merged(ids, depths, sampled.nonzero()[0] - 1)
    picked_logits(model, layout)
    assert sizes == [len(layout.picks.unique())] and sizes[0] < layout.tokens / 2


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_a_lora_gets_the_gradients_of_separate_passes(name):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))

    calls, stock, masked = random_calls(2), adapted(family_model(name)), family_model(name, "pop_mask")
    guard(masked)
    masked.gradient_checkpointing_enable()
    masked = adapted(masked)
    expected = with_gradients(stock, separate_log_probs(stock, calls))
    assert_close(with_gradients(masked, packed_log_probs(masked, calls)), expected)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
@torch.no_grad()
def test_the_rows_of_a_padded_batch_share_no_state(name):
    model, ids = family_model(name, "pop_mask"), torch.tensor([[5, 6, 7, 8], [9, 10, 0, 0]])
    guard(model)
    logits = model(ids, position_ids=torch.tensor([[0, 1, 1, 2], [0, 1, 0, 0]]), attention_mask=ids != 0).logits
    for actual, context in ((logits[0, 3], [5, 7, 8]), (logits[1, 1], [9, 10])):
        assert_close(actual, family_model(name)(torch.tensor([context])).logits[0, -1])


def test_what_would_be_wrong_is_refused_with_or_without_the_guard():
    calls = random_calls(0)
    with pytest.raises(ValueError, match="an indexer"):
        guard(family_model("glm_moe_dsa", "pop_mask"))
    with pytest.raises(ValueError, match="chosen keys"):
        packed_log_probs(family_model("glm_moe_dsa", "pop_mask"), calls)
    for name in ("qwen3_5", "lfm2"):
        with pytest.raises(ValueError, match=r"only after `guard\(model\)`"):
            packed_log_probs(family_model(name, "pop_mask"), calls)
    guard(model := family_model("qwen3_next", "pop_mask"))
    with pytest.raises(ValueError, match="key-value cache"):
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)


def test_the_guard_notices_a_recurrent_layer_that_went_round_it(monkeypatch):
    monkeypatch.setattr(recurrent, "follow_tree", lambda _: None)
    guard(model := family_model("qwen3_next", "pop_mask"))
    with pytest.raises(RuntimeError, match=r"Only 0 of .* 1 layers used the pop mask's convolution"):
        packed_log_probs(model, random_calls(0))


def probe_of(name, **changes):
    probe = Probe(family_config(name, **changes), AutoModelForCausalLM.from_config)
    assert probe.untried is None
    return probe


@pytest.mark.parametrize(
    ("name", "changes", "module", "function", "broken"),
    [
        ("lfm2", {}, convolution, "on_tree", lambda _, convolve, *arguments: convolve(*arguments[:-1])),
        (
            "qwen3_5_text",
            {},
            delta,
            "piece_by_piece",
            lambda stock, rule, inputs, plan: rule(*(tensor[None] for tensor in inputs))[0][0],
        ),
        ("gpt_oss", {}, blocks, "attend", lambda stock, q, k, v, sinks, *rest: stock(q, k, v, None, *rest)),
        (
            "mistral",
            {"sliding_window": 4096},
            blocks,
            "attend",
            lambda stock, q, k, v, sinks, plan, window, scale: stock(q, k, v, sinks, plan, window and 5, scale),
        ),
    ],
    ids=["convolution", "state", "sinks", "window"],
)
def test_the_miniature_shows_each_way_to_be_wrong(monkeypatch, name, changes, module, function, broken):
    probe, chance = probe_of(name, **changes), torch.get_rng_state()
    assert probe.fault(replays=False) is None and torch.equal(torch.get_rng_state(), chance)
    monkeypatch.setattr(module, function, partial(broken, getattr(module, function)))
    assert "nats off" in probe.fault(replays=False) and probe.fault(replays=True) is None


def test_the_miniature_is_small_for_a_large_model_and_takes_no_gpu_kernel(monkeypatch):
    from transformers.models.qwen3_5_moe import Qwen3_5MoeTextConfig, modeling_qwen3_5_moe

    def gpu_only(*args, **kwargs):
        raise RuntimeError("Pointer argument cannot be accessed from Triton")

    for name in ("FusedRMSNormGated", "chunk_gated_delta_rule"):
        monkeypatch.setattr(modeling_qwen3_5_moe, name, gpu_only, raising=False)
    probe = Probe(Qwen3_5MoeTextConfig(num_hidden_layers=8), AutoModelForCausalLM.from_config)  # as wide as 35B-A3B
    assert probe.untried is None and probe.fault(replays=False) is None
