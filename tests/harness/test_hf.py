"""The `hf` backend, with a tiny model."""

import json
import os
import statistics
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from lm_eval.models.huggingface import HFLM

from ragen_tasks.errors import InputError
from support import ROOT
from support.evaluation import Recorder, evaluate
from support.two_ranks import SETTINGS, scores_that_differ

SHORT = {"rollouts": 4, "max_turns": 2, "max_tokens": 12}


def replies(transcripts):
    return [tuple(turn.reply for turn in transcript.turns) for transcript in transcripts]


def spy_on_calls(model):
    """Each call's prompt and reply, as ids, taken from transformers' `generate` and not from the product."""
    calls, generate = [], model.model.generate

    def spy(**arguments):
        rows = generate(**arguments)
        for row, mask in zip(rows, arguments["attention_mask"], strict=True):
            reply = row[len(mask) :].tolist()
            end = reply.index(model.eot_token_id) + 1 if model.eot_token_id in reply else None
            calls.append((row[: len(mask)][mask.bool()].tolist(), reply[:end]))
        return rows

    model.model.generate = spy
    return calls


def teacher_forced(model, prompt, reply, temperature=1):
    return (model.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)


@pytest.mark.parametrize("template", [False, True])
def test_hf_gets_the_chat_template_and_unshaped_sampling(tiny_agent, template):
    model = HFLM(str(tiny_agent), device="cpu", batch_size=4)
    with patch.object(model.model, "generate", wraps=model.model.generate) as generate:
        _, transcripts = evaluate(model, ragen={"rollouts": 2, "max_tokens": 8}, apply_chat_template=template)
    assert [len(t.turns) for t in transcripts] == [5] * 4
    first = generate.call_args_list[0].kwargs
    assert model.tokenizer.decode(first["input_ids"][0]).endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert [first[key] for key in ("temperature", "top_k", "top_p", "repetition_penalty")] == [0.5, 0, 1, 1]


def test_gen_kwargs_change_the_recorded_settings_and_temperature_zero_is_greedy(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu")
    scores, [a, b] = evaluate(model, ragen={"rollouts": 2}, limit=1, gen_kwargs="temperature=0,max_new_tokens=6")
    settings = scores["config"]["metadata"]["ragen"]["settings"]
    assert (settings["temperature"], settings["max_tokens"], a.turns) == (0, 6, b.turns)
    assert "cut off after 6 tokens" in a.prompt


@pytest.mark.parametrize(("dtype", "batch_size"), [("bfloat16", 1), ("float32", 2)])
def test_slow_defaults_are_pointed_out(tiny_agent, caplog, dtype, batch_size):
    model = HFLM(str(tiny_agent), device="cpu", dtype=dtype, batch_size=batch_size)
    evaluate(model, ragen={"rollouts": 1, "max_tokens": 1})
    assert [hint in caplog.text for hint in ("add --batch_size", "add dtype=float32")] == [batch_size == 1] * 2


def test_tokens_cuts_and_entropy_equal_teacher_forcing(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu", batch_size=3)
    calls = spy_on_calls(model)
    scores, _ = evaluate(model, "agentic_rag_mini", {**SHORT, "max_tokens": 9, "temperature": 0.7}, limit=1)
    with torch.no_grad():
        logprobs = torch.cat([teacher_forced(model, *call) for call in calls])
    cut = [reply[-1] != model.eot_token_id for _, reply in calls]
    assert 0 < sum(cut) < len(cut)
    assert scores["token_entropy"] == pytest.approx(float(-(logprobs.exp() * logprobs).sum(-1).mean()), rel=1e-4)
    assert (scores["response_tokens"], scores["cut_rate"]) == (len(logprobs) / 4, pytest.approx(statistics.mean(cut)))
    assert scores["record"]["token_entropy_method"].startswith("exact")


def test_a_model_with_no_chat_template_stops_where_it_speaks_for_the_user(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu")
    model.tokenizer.chat_template = None
    answer, more = (model.tok_encode(text) for text in ("<answer>Up</answer>\n\nUser:", " Well done, go on!"))

    def scripted(input_ids, logits_processor, **_):
        for _ in answer + more:
            logits_processor(input_ids, torch.zeros(1, 2))
        return torch.cat([input_ids, torch.tensor([answer + more])], dim=1)

    model.model.generate = scripted
    scores, [transcript] = evaluate(model, ragen={"rollouts": 1, "max_turns": 1}, limit=1)
    assert (transcript.turns[0].reply, scores["record"]["prompt_format"]) == ("<answer>Up</answer>", "plain")
    assert (scores["response_tokens"], scores["cut_rate"]) == (len(answer), 0)


def test_grad_norm_equals_the_gradient_of_the_whole_loss(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu")  # one call at a time, so that they come in the episodes' order
    model.model.lm_head.weight.requires_grad_(False)
    calls = spy_on_calls(model)
    with scores_that_differ():
        scores, _ = evaluate(model, ragen={**SHORT, "max_turns": 1, "temperature": 3, "grad_norm": True}, limit=1)
    assert all(weight.grad is None for weight in model.model.parameters())
    assert not model.model.lm_head.weight.requires_grad

    rewards = torch.tensor([0.0, 1, 4, 9])
    model.model.requires_grad_(True)
    terms = [teacher_forced(model, prompt, reply, 3)[range(len(reply)), reply] for prompt, reply in calls]
    advantages = (rewards - rewards.mean()) / rewards.std()
    (sum(gain * term.sum() for gain, term in zip(advantages, terms, strict=True)) / sum(map(len, terms))).backward()
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in model.model.parameters()])
    assert expected > 1e-3  # equal replies would cancel
    assert scores["grad_norm"] == pytest.approx(float(expected), rel=1e-4)
    assert scores["grad_norm_stderr"] == "N/A"


def test_the_collapse_metric_is_opt_in_and_needs_weights(tiny_agent):
    model, ragen = HFLM(str(tiny_agent), device="cpu", batch_size=16), {"max_turns": 2, "max_tokens": 24, "rollouts": 4}
    scores, _ = evaluate(model, "agentic_rag_mini", ragen | {"temperature": 1, "collapse": True}, limit=3)
    assert scores["collapse_any_turn_samples"] == 64 and scores["collapse_any_turn_mi_stderr"] == "N/A"
    assert abs(scores["collapse_any_turn_mi"]) < 0.2  # this model's thoughts are stock phrases
    assert "collapse" not in scores["record"]["departures"]
    with pytest.raises(InputError, match="collapse needs the model's weights"):
        evaluate(Recorder(""), ragen={"collapse": True})


def test_grad_norm_is_opt_in_and_needs_weights_and_rollouts(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu", batch_size=4)
    assert "grad_norm" not in evaluate(model, ragen=SHORT, limit=1)[0]
    assert "grad_norm" not in evaluate(model, ragen={**SHORT, "rollouts": 1, "grad_norm": True}, limit=1)[0]
    with pytest.raises(InputError, match="Use --model hf"):
        evaluate(Recorder(""), ragen={"grad_norm": True})


def test_the_seed_decides_the_samples_and_equal_prompts_in_other_batches_differ(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu", batch_size=2)
    ragen = {**SHORT, "rollouts": 8, "temperature": 5}
    first, again, other = (
        replies(evaluate(model, ragen=ragen, limit=1, torch_random_seed=seed)[1]) for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first, *other}) == 16


def test_an_interrupted_run_resumes_with_distinct_rollouts_but_not_on_other_weights(tiny_agent, tmp_path):
    options = {"ragen": {**SHORT, "temperature": 5}, "limit": 1}
    whole = replies(evaluate(HFLM(str(tiny_agent), device="cpu"), **options)[1])
    options["use_cache"] = str(tmp_path / "cache")
    model = HFLM(str(tiny_agent), device="cpu")
    calls = spy_on_calls(model)

    def interrupt(*_):
        if len(calls) == 3:
            raise KeyboardInterrupt

    with model.model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        evaluate(model, **options)
    assert replies(evaluate(model, **options)[1]) == whole
    assert (len(calls), len(set(whole))) == (8, 4)
    model.model.lm_head.weight.data *= 1.01
    evaluate(model, **options)
    assert len(calls) == 16


@pytest.mark.parametrize(("task", "temperature"), [("ragen_sokoban", 0), ("agentic_rag_mini", 1)])
def test_reusing_prefixes_changes_no_episode(tiny_agent, monkeypatch, task, temperature):
    def play():
        model, tokens = HFLM(str(tiny_agent), device="cpu", batch_size=3), []
        model.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel()))
        scores, transcripts = evaluate(
            model, task, {**SHORT, "rollouts": 2, "max_turns": 4, "temperature": temperature}
        )
        assert model.model.config._attn_implementation == "sdpa"
        return replies(transcripts), scores["token_entropy"], sum(tokens)

    episodes, entropy, tokens = play()
    monkeypatch.setattr("ragen_tasks.harness.backends.hf.can_reuse", lambda *_: False)
    expected, expected_entropy, all_tokens = play()
    assert (episodes, entropy) == (expected, pytest.approx(expected_entropy, rel=1e-4))
    assert tokens < all_tokens / 3


def test_the_automatic_batch_size_is_probed_once(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu", batch_size="auto", max_batch_size=3)
    with patch.object(model, "_detect_batch_size", wraps=model._detect_batch_size) as probe:
        _, transcripts = evaluate(model, ragen={**SHORT, "max_context_tokens": 1000})
    assert (probe.call_count, [len(transcript.turns) for transcript in transcripts]) == (1, [2] * 8)


@pytest.mark.slow
def test_two_ranks_with_uneven_work_score_as_one(tiny_agent, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "support.two_ranks", tiny_agent, tmp_path]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT / "tests", env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    direct, lock_step = json.loads((tmp_path / "scores.json").read_text())

    with scores_that_differ():
        alone, _ = evaluate(HFLM(str(tiny_agent), device="cpu"), "agentic_rag_mini", SETTINGS, limit=3)
    assert alone["grad_norm"] > 1e-3
    for name in ("sample_len", "response_tokens,none", "token_entropy,none", "grad_norm,none"):
        assert direct[name] == pytest.approx(alone[name], rel=1e-4)
    # One rank wins its board at once. The other plays two for five turns, with no action that could be invalid.
    assert (lock_step["sample_len"], lock_step["success_rate,none"]) == (3, pytest.approx(1 / 3))
    assert "invalid_action_rate,none" not in lock_step
