"""The oracle is the model's own attention, over each whole context with no cache."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from support.tiny_model import tiny_model, tiny_tokenizer
from verl_ext.cpu.decoding import Decoder, Request, draw
from verl_ext.cpu.prefixes import PrefixTree
from verl_ext.cpu.runners import PagedRunner, PlainRunner, choose_runner

LETTERS = SimpleNamespace(decode=lambda ids, **_: "".join(chr(48 + token) for token in ids))

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
PAGED_MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 12, "shared_expert_intermediate_size": 16, **EXPERTS},
    "gpt2": {},
}
PLAIN_MODELS = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "falcon_h1": MAMBA,  # attention and a state-space mixer in every layer
    "mamba": {"state_size": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},  # attention sinks
    "bloom": {},
}


def decoder_for(model, capacity=None, end_ids=(), tokenizer=LETTERS, max_running=64):
    runner, _ = choose_runner(model.eval())
    return Decoder(PagedRunner(model, capacity) if capacity else runner, tokenizer, end_ids, max_running)


def complete(decoder, requests, stagger=False):
    completions = []
    for request in requests:
        completions.append(decoder.add(request))
        if stagger:
            decoder.step()
    while decoder.busy:
        decoder.step()
    return completions


def check_log_probs(model, completion):
    request, tokens = completion.request, completion.token_ids
    assert completion.error is None and len(tokens) == request.max_tokens
    logits = model(torch.tensor([[*request.prompt_ids, *tokens]])).logits[0, -len(tokens) - 1 : -1]
    expected = (logits / request.temperature).log_softmax(-1)[range(len(tokens)), tokens]
    assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", [*PAGED_MODELS, *PLAIN_MODELS])
def test_every_kind_of_model_gets_true_log_probs_over_turns_and_pops(name):
    oracle, model = (tiny_model(name, "eager", **{**PAGED_MODELS, **PLAIN_MODELS}[name]).eval() for _ in range(2))
    runner, reason = choose_runner(model)
    assert isinstance(runner, PagedRunner if name in PAGED_MODELS else PlainRunner), reason
    decoder = Decoder(runner, LETTERS, (), 64)
    prompts = [list(range(3, 4 + 7 * (i // 2))) for i in range(6)]
    for turn in range(3):
        requests = [Request(prompt, 2 + i % 3, 0.7, seed=i) for i, prompt in enumerate(prompts)]
        completions = complete(decoder, requests, stagger=turn == 1)
        for completion in completions:
            check_log_probs(oracle, completion)
        kept = [[*each.request.prompt_ids, *each.token_ids] for each in completions]
        prompts = [[*(context[:-4] if turn else context), 9, 8, 7] for context in kept]


@pytest.fixture(scope="module")
def llamas():
    model = tiny_model(vocab_size=4).eval()
    choose_runner(model)
    return model, tiny_model(vocab_size=4).eval()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=8), st.integers(1, 4)), max_size=12),
    st.integers(12, 50),
    st.integers(1, 6),
    st.booleans(),
)
def test_a_seed_gives_the_same_tokens_whatever_the_batch_and_the_memory(llamas, shapes, capacity, max_running, stagger):
    model, oracle = llamas
    requests = [Request(prompt, length, seed=i % 5) for i, (prompt, length) in enumerate(shapes)]
    together = complete(Decoder(PagedRunner(model, capacity), LETTERS, (), max_running), requests, stagger)
    alone = complete(Decoder(PlainRunner(oracle), LETTERS, (), 1), requests)
    for one, other in zip(together, alone, strict=True):
        assert one.token_ids == other.token_ids
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


def test_no_token_is_computed_twice_but_for_its_logits():
    model, passes = tiny_model(), []
    decoder = decoder_for(model)
    model.register_forward_pre_hook(lambda _, args: passes.append(args[0].numel()))
    prompt = list(range(20))

    def cost(*requests):
        passes.clear()
        return complete(decoder, requests), passes

    (first, *_), group = cost(*[Request(prompt, 3, temperature=0)] * 8)
    assert group == [20, 1, 1]
    assert cost(Request([*prompt, *first.token_ids, 30, 31], 1))[1] == [3]  # the next turn
    assert cost(Request([*prompt[:10], 40, 41], 1), Request(prompt[:15], 1))[1] == [2 + 1]  # two pops


def test_a_request_joins_a_running_batch_and_leaves_before_it():
    decoder = decoder_for(tiny_model())
    long = decoder.add(Request([1, 2], 9))
    assert decoder.step() == []
    short = decoder.add(Request([3], 2))
    assert decoder.step() + decoder.step() == [short]
    assert len(long.token_ids) == 3


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.booleans()), max_size=40))
def test_a_slot_that_is_not_new_holds_that_very_prefix(contexts):
    tree, held, paths = PrefixTree(16), {}, []
    for tokens, stays_open in contexts:
        while (path := tree.open(len(tokens))) is None:
            tree.close(paths.pop(0)[0])
        new = tree.extend(path, tokens)
        held.update({path.slots[i]: tokens[: i + 1] for i in range(len(tokens) - new, len(tokens))})
        paths.append((path, tokens))
        for each, text in paths:
            assert [held[slot] for slot in each.slots] == [text[: i + 1] for i in range(len(text))]
        if not stays_open:
            tree.close(paths.pop()[0])


def test_what_was_unused_for_longest_goes_first():
    tree = PrefixTree(6)

    def new_slots(tokens):
        new = tree.extend(path := tree.open(len(tokens)), tokens)
        tree.close(path)
        return new

    contexts = [[1, 1], [2, 2], [3, 3], [1, 1], [4, 4], [1, 1], [3, 3], [2, 2]]
    assert list(map(new_slots, contexts)) == [2, 2, 2, 0, 2, 0, 0, 2]


def test_a_request_too_long_for_the_memory_fails_alone():
    long, short = complete(decoder_for(tiny_model(), capacity=8), [Request([1] * 7, 2), Request([1] * 6, 2)])
    assert "Lower ext.max_context_tokens" in str(long.error)
    assert (short.error, len(short.token_ids)) == (None, 2)


def test_a_pass_that_fails_leaves_no_half_filled_slots():
    model = tiny_model()
    decoder, request = decoder_for(model), Request([1, 2, 3, 4], 2)
    hook = model.model.layers[0].register_forward_pre_hook(lambda *_: 1 / 0)
    assert isinstance(complete(decoder, [request])[0].error, ZeroDivisionError)
    hook.remove()
    check_log_probs(tiny_model(), *complete(decoder, [request]))


def test_greedy_top_k_top_p_stops_and_end_tokens():
    request = Request([5, 6], max_tokens=8, temperature=0)

    def sample(end_ids=(), **changes):
        return complete(decoder_for(tiny_model(), end_ids=end_ids), [replace(request, **changes)])[0].token_ids

    greedy = tiny_model().generate(torch.tensor([[5, 6]]), max_new_tokens=8, eos_token_id=None)[0, 2:].tolist()
    assert sample() == sample(temperature=1, top_k=1) == sample(temperature=1, top_p=1e-3) == greedy
    assert sample(temperature=1, seed=0) != greedy
    assert sample(stop=[LETTERS.decode(greedy[1:4])]) == greedy[:4]
    assert sample(end_ids={greedy[2]}) == greedy[: greedy.index(greedy[2]) + 1]


@pytest.mark.parametrize("stop", ["</b>", "é", "\n\n", "a </"])
def test_sampling_ends_with_the_token_that_completes_a_stop(stop):
    tokenizer = tiny_tokenizer(["</b>. \n\n"] * 9)
    script = tokenizer.encode("b> a </b>. é\n\nand on")
    runner = PlainRunner(None)
    runner.logits = lambda contexts: torch.eye(len(tokenizer))[None, script[len(contexts[0].tokens) - 1]]
    [completion] = complete(Decoder(runner, tokenizer, (), 1), [Request([0], len(script), 0, stop=[stop])])
    assert stop in tokenizer.decode(completion.token_ids)
    assert stop not in tokenizer.decode(completion.token_ids[:-1])


@pytest.mark.parametrize(("changes", "kept"), [({}, 7), ({"top_k": 4}, 4), ({"top_p": 0.5}, 2)])
def test_draws_follow_the_distribution(changes, kept):
    probs, count = torch.tensor([0.02, 0.3, 0.05, 0.25, 0.08, 0.2, 0.1]), 4000
    generators = [np.random.default_rng(seed) for seed in range(count)]
    tokens, log_probs = draw(probs.log().repeat(count, 1) / 2, [Request([0], 1, 0.5, **changes)] * count, generators)
    likely, drawn = probs.topk(kept), np.bincount(tokens, minlength=7)
    assert drawn[likely.indices].sum() == count
    assert chisquare(drawn[likely.indices], (likely.values.double() / likely.values.double().sum() * count))[1] > 0.01
    assert log_probs == pytest.approx(probs.log()[tokens].tolist(), abs=1e-5)


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(FloatingPointError, match="diverged"):
        draw(torch.tensor([[0.0, torch.nan]]), [Request([0], 1)], [np.random.default_rng(0)])
