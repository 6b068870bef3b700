import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from support.calls import random_calls, separate_log_probs
from support.tiny_model import tiny_model
from verl_ext.popmask import guard, pack


def packed_log_probs(model, ids, positions, has_loss, **inputs):
    ids, positions, has_loss = torch.atleast_2d(ids, positions, has_loss)
    log_probs = model(ids, position_ids=positions, use_cache=False, **inputs).logits[:, :-1].log_softmax(-1)
    return log_probs.gather(2, ids[:, 1:, None])[..., 0][has_loss[:, 1:]]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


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
