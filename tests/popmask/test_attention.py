import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from support.calls import random_calls, separate_log_probs
from support.tiny_model import tiny_model
from verl_ext.popmask import guard, last_layer, pack
from verl_ext.popmask.kernels import blocks
from verl_ext.popmask.layouts import merged, picked_logits

MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 7},
    "gemma3_text": {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    # This one states its window only in its mask.
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}


def packed_log_probs(model, ids, positions, has_loss, **inputs):
    ids, positions, has_loss = torch.atleast_2d(ids, positions, has_loss)
    log_probs = model(ids, position_ids=positions, use_cache=False, **inputs).logits[:, :-1].log_softmax(-1)
    return log_probs.gather(2, ids[:, 1:, None])[..., 0][has_loss[:, 1:]]


def with_gradients(model, log_probs):
    (log_probs * torch.linspace(-1, 1, len(log_probs))).mean().backward()
    return log_probs, {name: weight.grad for name, weight in model.named_parameters()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", MODELS)
def test_a_packed_row_equals_separate_passes_in_values_and_gradients(name, seed, monkeypatch):
    calls = random_calls(seed)
    stock, masked = (tiny_model(name, kind, **MODELS[name]) for kind in ("eager", "pop_mask"))
    if seed % 2:
        guard(masked)
        masked.gradient_checkpointing_enable()
    if seed >= 2:
        monkeypatch.setattr(blocks, "BLOCK", 5)
    expected = with_gradients(stock, separate_log_probs(stock, calls))
    assert_close(with_gradients(masked, packed_log_probs(masked, *pack(calls))), expected)


@pytest.mark.parametrize("name", sorted(last_layer.FAMILIES))
def test_the_last_layer_runs_only_where_there_is_loss_and_changes_no_gradient(name, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 9)
    calls, sizes = random_calls(1), []
    stock, masked = (tiny_model(name, kind, **MODELS[name]) for kind in ("eager", "pop_mask"))
    guard(masked)
    masked.gradient_checkpointing_enable()
    masked.model.layers[-1].mlp.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[1]))
    ids, depths, sampled = pack(calls)
    layout = merged(ids.numpy(), depths.numpy(), sampled.nonzero()[:, 0].numpy() - 1)
    log_probs = picked_logits(masked, layout).log_softmax(-1).gather(1, ids[sampled, None])[:, 0]
    assert_close(with_gradients(masked, log_probs), with_gradients(stock, separate_log_probs(stock, calls)))
    assert set(sizes) == {len(layout.picks.unique())} and sizes[0] < layout.inputs["input_ids"].numel() / 2
    assert_close(packed_log_probs(masked, ids, depths, sampled), log_probs)  # with no picks, it runs everywhere


def test_stock_attention_gets_a_packed_row_wrong():
    calls, stock = random_calls(0), tiny_model()
    assert (packed_log_probs(stock, *pack(calls)) - separate_log_probs(stock, calls)).abs().max() > 0.5


@pytest.mark.parametrize("layout", ["one row", "right", "left"])
def test_padding_free_and_padded_batches(layout):
    episodes = [random_calls(seed, steps=4 + seed) for seed in range(3)]
    columns = list(zip(*map(pack, episodes), strict=True))
    inputs = {}
    if layout == "one row":
        batch = [torch.cat(column) for column in columns]
    else:
        batch = [pad_sequence(list(column), batch_first=True, padding_side=layout) for column in columns]
        inputs["attention_mask"] = batch[0] != 0
    expected = torch.cat([separate_log_probs(tiny_model(), calls) for calls in episodes])
    assert_close(packed_log_probs(tiny_model(attention="pop_mask"), *batch, **inputs), expected)


def test_what_the_attention_cannot_do_is_an_error():
    model, ids = tiny_model(attention="pop_mask"), torch.tensor([[0, 5, 6]])
    with pytest.raises(ValueError, match="would see padding"):
        model(ids, attention_mask=ids != 0)
    with pytest.raises(ValueError, match=r"position_ids\[2\] is 3"):
        model(ids, position_ids=torch.tensor([[0, 1, 3]]))
    with pytest.raises(ValueError, match="key-value cache"):
        model.generate(ids[:, 1:], max_new_tokens=2, min_new_tokens=2)
    with pytest.raises(ValueError, match="soft-capped"):
        tiny_model("gemma2", "pop_mask")(ids)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attention": "sdpa"}, 'attn_implementation="pop_mask"'),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"model_type": "gemma2"}, "soft-caps"),
    ],
)
def test_the_guard_refuses_models_that_a_mask_cannot_serve(config, message):
    with pytest.raises(ValueError, match=message):
        guard(tiny_model(**{"attention": "pop_mask", **config}))


def test_the_guard_notices_when_depths_reach_a_stock_attention():
    from peft import LoraConfig, get_peft_model

    model, row = tiny_model(attention="pop_mask"), pack(random_calls(0))
    guard(model)
    with pytest.raises(ValueError, match="position_ids"):
        model(row.input_ids[None])
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="Only 0 of LlamaForCausalLM's 2 layers"):
        packed_log_probs(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), *row)
