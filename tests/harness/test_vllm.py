"""The `vllm` backend on a real vLLM. `make test-vllm` runs this on a CPU; without vLLM it is skipped."""

import pytest

from support.evaluation import evaluate

pytest.importorskip("vllm", reason="needs vLLM; see `make test-vllm`")

SHORT = {"rollouts": 4, "max_turns": 2, "max_tokens": 12, "max_context_tokens": 2048}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Random weights, with heads of a size that vLLM has kernels for."""
    from support.tiny_model import tiny_model, tiny_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("model"), tiny_tokenizer(["You are playing Sokoban."])
    shape = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 2048}
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(folder):
    from lm_eval.models.vllm_causallms import VLLM

    return VLLM(folder, dtype="float32", max_model_len=2048, enforce_eager=True, kv_cache_memory_bytes=2**28)


def replies(transcripts):
    return [tuple(turn.reply for turn in transcript.turns) for transcript in transcripts]


def test_greedy_episodes_equal_hfs_and_top_k_entropy_bounds_its_exact_one(model, folder):
    ragen = {**SHORT, "rollouts": 1, "temperature": 0}
    ours, transcripts = evaluate(model, ragen=ragen, gen_kwargs="logprobs=20")
    exact, expected = evaluate("hf", ragen=ragen, model_args=f"pretrained={folder},dtype=float32", device="cpu")
    assert replies(transcripts) == replies(expected)
    for name in ("response_tokens", "peak_context_tokens", "cut_rate"):
        assert ours[name] == exact[name]
    assert 0.5 * exact["token_entropy"] < ours["token_entropy"] < exact["token_entropy"]
    assert ours["record"]["token_entropy_method"] == "top-k lower bound"


def test_replies_end_at_the_end_token_or_where_the_model_speaks_for_the_user(model, monkeypatch):
    def only(*tokens):
        return {"ragen": {**SHORT, "max_tokens": 200}, "gen_kwargs": {"allowed_token_ids": list(tokens)}}

    [letter] = model.tokenizer.encode("a")
    _, transcripts = evaluate(model, **only(letter, model.eot_token_id))
    for turn in (turn for transcript in transcripts for turn in transcript.turns):
        assert turn.reply == "a" * (turn.reply_tokens - (not turn.cut))
    assert not all(transcript.turns[0].cut for transcript in transcripts)

    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    monkeypatch.setattr("ragen_tasks.harness.backends.base.PLAIN_STOP", "aa")
    scores, transcripts = evaluate(model, **only(letter))
    assert (set(replies(transcripts)), scores["response_tokens"], scores["cut_rate"]) == ({("", "")}, 4, 0)


def test_rollouts_differ_and_the_seed_repeats_them(model):
    first, again, other = (replies(evaluate(model, ragen=SHORT, fewshot_random_seed=seed)[1]) for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 16


def test_a_prompt_that_vllm_would_cut_ends_its_episode(model):
    scores, _ = evaluate(model, ragen={"rollouts": 1, "max_tokens": 1800})
    assert scores["overflow_rate"] == 1
    assert scores["record"]["departures"]["max_context_tokens"] == {"protocol": 4096, "used": 2048}


def test_a_cached_run_makes_no_call(model, tmp_path, monkeypatch):
    _, first = evaluate(model, ragen=SHORT, use_cache=str(tmp_path / "cache"))
    monkeypatch.setattr(model, "_model_generate", None)
    assert evaluate(model, ragen=SHORT, use_cache=str(tmp_path / "cache"))[1] == first


def test_a_running_text_keeps_the_stop_that_ends_a_reply(model, monkeypatch):
    monkeypatch.setattr("ragen_tasks.episode.formats.search_r1.SearchR1Format.stops", ("aa",))
    only_a = {"allowed_token_ids": model.tokenizer.encode("a")}
    _, transcripts = evaluate(model, "search_r1_mini", {**SHORT, "rollouts": 1}, gen_kwargs=only_a)
    assert set(replies(transcripts)) == {("aa", "aa")}
