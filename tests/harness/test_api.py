"""The API backends, against a server on loopback."""

import json
import math
import socket
import statistics
import threading
import time
from collections import Counter

import pytest

from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError, ServerError
from support.chat_server import Raw
from support.evaluation import evaluate, over_http, random_player
from support.policies import sokoban_solver

KEY = "sk-0123456789"
CHAT_BACKENDS = ["local-chat-completions", "openai-chat-completions", "anthropic-chat-completions"]


@pytest.fixture(autouse=True)
def keys_and_short_waits(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setattr("ragen_tasks.harness.backends.api.FIRST_WAIT", 0.001)


def second_board(body):
    return "#XP###" not in body["messages"][0]["content"]


@pytest.mark.parametrize("template", [False, True])
@pytest.mark.parametrize("concurrent", [1, 4])
def test_chat_api_with_and_without_the_template_flag(template, concurrent):
    scores, transcripts, bodies = over_http(
        sokoban_solver, model_args=f"num_concurrent={concurrent}", apply_chat_template=template
    )
    assert (scores["success_rate,none"], len(transcripts)) == (1, 32)
    assert {(body["temperature"], body["max_tokens"]) for body in bodies} == {(0.5, 400)}
    assert scores["config"]["metadata"]["ragen"]["prompt_format"] == "messages"
    assert "secret" not in json.dumps(scores["config"])


@pytest.mark.parametrize("concurrent", [1, 4])
def test_null_empty_and_malformed_replies_cost_one_turn_each(concurrent):
    def policy(body):
        turn = len(body["messages"]) // 2
        return [None, "", "\ud800<answer>", "<think><answer>Up</answer>"][turn] if turn < 4 else sokoban_solver(body)

    scores, transcripts, _ = over_http(policy, model_args=f"num_concurrent={concurrent}", ragen={"rollouts": 1})
    assert scores["success_rate,none"] == 1
    assert [[turn.well_formed for turn in t.turns] for t in transcripts] == [[False] * 4 + [True]] * 2


def test_each_request_has_its_own_seed_whatever_the_concurrency():
    scores, serial, bodies = over_http(random_player, limit=4)
    assert len({body["seed"] for body in bodies}) == len(bodies)
    assert over_http(random_player, limit=4, model_args="num_concurrent=8")[1] == serial
    assert over_http(random_player, limit=4, fewshot_random_seed=5)[1] != serial
    assert over_http(random_player, limit=1, random_seed=5)[1] != serial[:16]
    assert over_http(random_player, limit=1, random_seed=1234)[1] == serial[:16]  # as after --seed 1234

    rates = [statistics.mean(t.success for t in serial[i : i + 16]) for i in range(0, 64, 16)]
    assert scores["success_rate,none"] == pytest.approx(statistics.mean(rates))
    assert scores["success_rate_stderr,none"] == pytest.approx(statistics.stdev(rates) / 2)


def test_seeded_requests_still_run_concurrently():
    together = threading.Barrier(4, timeout=20)

    def policy(body):
        together.wait()
        return sokoban_solver(body)

    assert over_http(policy, model_args="num_concurrent=4,max_retries=1")[0]["success_rate,none"] == 1


def test_a_prompt_that_the_backend_would_cut_stops_the_run_or_ends_its_episode(tiny_agent, caplog):
    run = (lambda body: "x " * 300, "local-completions", f"model={tiny_agent},tokenizer_backend=huggingface")
    with pytest.raises(ServerError, match="Set max_length=4097"):
        over_http(*run, ragen={"rollouts": 1}, limit=1)
    _, [transcript], bodies = over_http(*run, ragen={"rollouts": 1, "check_server": False}, limit=1)
    assert transcript.stop_reason is StopReason.CONTEXT_OVERFLOW
    assert 0 < len(bodies) == len(transcript.turns) < 5
    assert "raise max_length in --model_args" in caplog.text


@pytest.mark.parametrize("model", CHAT_BACKENDS)
def test_a_busy_server_is_waited_for_beyond_max_retries(model):
    busy = iter(
        [Raw(429, {"error": {"message": "Slow down."}}, [("Retry-After", "0")])] * 4 + [Raw(529, ""), Raw(500, "")]
    )
    scores, transcripts, bodies = over_http(
        lambda body: next(busy, None) or sokoban_solver(body), model, "model=m,max_retries=2", ragen={"rollouts": 2}
    )
    assert (scores["success_rate"], scores["failure_rate"], len(bodies)) == (1, 0, 6 + 4)
    assert transcripts[0].turns[0].reply == sokoban_solver({"messages": transcripts[0].context(0)})


def test_the_wait_is_the_servers_and_ends_at_the_timeout():
    times = []

    def policy(body):
        times.append(time.monotonic())
        return Raw(429, "Slow down.", [("Retry-After", "0.4")])

    with pytest.raises(ServerError, match="HTTP 429: Slow down"):
        over_http(policy, model_args="timeout=1", limit=1, ragen={"rollouts": 1})
    assert len(times) == 3
    assert times[1] - times[0] >= 0.4


def test_anthropic_gets_no_seed_and_its_thinking_is_counted_but_not_played():
    options = {"system_instruction": "Be brief.", "ragen": {"rollouts": 1}, "limit": 1}
    scores, [transcript], [body] = over_http(sokoban_solver, "anthropic-chat-completions", "model=m", **options)
    assert (body["system"], body["temperature"], "seed" in body) == ("Be brief.", 0.5, False)
    assert transcript.success
    assert (scores["response_tokens"], scores["peak_context_tokens"]) == (6 + 2, 107 + 8)


@pytest.mark.parametrize("name", ["Qwen2.5-7B", "o3", "gpt-4o"])
def test_a_models_name_changes_no_parameter(name):
    scores, _, bodies = over_http(sokoban_solver, "openai-chat-completions", f"model={name}", ragen={"rollouts": 1})
    assert (bodies[0]["model"], bodies[0]["temperature"], bodies[0]["stop"]) == (name, 0.5, ["<|endoftext|>"])
    assert scores["record"]["departures"].keys() == {"limit", "rollouts"}


@pytest.mark.parametrize(
    ("response", "tries", "cause"),
    [
        (Raw(500, f"Key {KEY} broke it."), 3, "HTTP 500: Key *** broke it."),
        (Raw(400, "Flagged."), 1, "HTTP 400: Flagged."),
        (Raw(200, "<html>Sign in</html>"), 3, "not JSON: <html>"),
        (Raw(200, {"choices": []}), 3, "holds no reply"),
        (Raw(200, {"error": {"message": "Overloaded"}}), 3, "Overloaded"),
        (Raw(200, {"choices": [{"index": 0, "finish_reason": "stop"}]}), 3, "holds no reply"),
        (Raw(200, {"choices": [{"index": 0, "message": {"content": ""}, "finish_reason": "abort"}]}), 3, "abort"),
        (Raw(200, {"choices": [{"message": {"content": ""}, "error": {"message": "Upstream died"}}]}), 3, "Upstream"),
        (Raw(200, {"choices": [{"message": {}, "finish_reason": "stop"}]}), 3, "holds no reply"),
        (Raw(500, "This model's maximum context length is 9 tokens."), 3, "HTTP 500"),
    ],
)
def test_a_servers_failure_is_left_out_and_counted(caplog, response, tries, cause):
    seeds = []

    def policy(body):
        seeds.append(body["seed"])
        return response if body["seed"] == seeds[0] else sokoban_solver(body)

    scores, transcripts, _ = over_http(policy)
    [failed] = [transcript for transcript in transcripts if transcript.stop_reason is StopReason.FAILED]
    assert (scores["success_rate"], scores["failure_rate"], scores["malformed_rate"]) == (1, 1 / 32, 0)
    assert (Counter(seeds)[seeds[0]], failed.turns) == (tries, [])
    assert cause in failed.failure
    assert "1 of 32 episodes met an infrastructure error" in caplog.text


def test_an_instance_with_no_rollout_left_is_in_no_mean():
    ragen = {"rollouts": 2, "max_failed_share": 0.6}
    scores, _, _ = over_http(lambda body: Raw(500, "") if second_board(body) else sokoban_solver(body), ragen=ragen)
    assert (scores["success_rate"], scores["failure_rate"]) == (1, 0.5)
    assert scores["success_floor"] == scores["samples"][0]["success_floor"]


@pytest.mark.parametrize(
    ("response", "limit", "message"),
    [
        (Raw(401, f"Wrong key {KEY}"), 2, r"Wrong key \*\*\* Check the key"),
        (Raw(429, {"error": {"code": "insufficient_quota"}}), 2, "refuses this run"),
        (Raw(402, "Pay."), 2, "refuses this run: HTTP 402"),
        (Raw(503, "Down."), 2, "(?s)2 of 32 episodes failed.*HTTP 503: Down"),
        (Raw(503, "Down."), 64, "first 10 calls failed: HTTP 503: Down"),
    ],
)
def test_a_server_that_keeps_failing_stops_the_run_with_the_cause(response, limit, message):
    with pytest.raises(ServerError, match=message):
        over_http(lambda body: response, limit=limit)


def test_a_server_that_is_not_there_stops_the_run():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match=r"could not be reached \(ClientConnectorError\)"):
            evaluate("local-chat-completions", model_args=f"base_url=http://127.0.0.1:{unanswered.getsockname()[1]}")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("local-chat-completions", "This model's maximum context length is 300 tokens."),
        ("local-chat-completions", "the request exceeds the available context size"),
        ("anthropic-chat-completions", "prompt is too long: 301 tokens > 300 maximum"),
    ],
)
def test_a_servers_overflow_ends_that_episode_alone(model, message):
    def policy(body):
        if second_board(body):
            return sokoban_solver(body)
        return "Hm." if len(body["messages"]) < 5 else Raw(400, {"error": {"message": message}})

    scores, transcripts, _ = over_http(policy, model, "model=m", ragen={"rollouts": 1, "check_server": False})
    assert (scores["success_rate"], scores["overflow_rate"], scores["failure_rate"]) == (0.5, 0.5, 0)
    assert [len(transcript.turns) for transcript in transcripts] == [2, 1]


def test_the_tasks_context_limit_holds_on_a_chat_api_and_history_keeps_within_it():
    ragen = {"rollouts": 1, "max_context_tokens": 1200}
    scores, _, _ = over_http(lambda body: "hm " * 300, ragen=ragen)
    assert (scores["overflow_rate"], scores["response_tokens"]) == (1, 900)
    scores, _, bodies = over_http(lambda body: "hm " * 300, ragen={**ragen, "history": 1})
    assert (scores["overflow_rate"], scores["response_tokens"]) == (0, 1500)
    assert max(len(body["messages"]) for body in bodies) == 3


def test_a_backend_with_no_room_for_a_reply_is_refused_before_any_call(tiny_agent):
    model_args = f"model={tiny_agent},tokenizer_backend=huggingface"
    with pytest.raises(InputError, match="Set max_length=45056"):
        over_http(None, "local-completions", model_args, task="ragen_sokoban_long")


@pytest.mark.parametrize("tokenizer", ["huggingface", "none"])
def test_completions_get_one_whole_prompt_a_request_whatever_the_batch_size(tiny_agent, tokenizer):
    model_args = f"model={tiny_agent},tokenizer_backend={tokenizer},tokenized_requests=False,max_length=4097"
    scores, _, bodies = over_http(
        lambda body: "<answer>Up</answer>\n\nUser: Well done!", "local-completions", model_args, batch_size=4
    )
    assert (scores["success_rate"], scores["record"]["departures"].keys()) == (0.5, {"limit"})
    assert bodies[0]["prompt"].startswith("User: You are" if tokenizer == "none" else "<|im_start|>user\nYou are")
    assert len({body["seed"] for body in bodies}) == len(bodies) == 16 * 5 + 16


@pytest.mark.parametrize("strip", [False, True])
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_reasoning_that_is_kept_stripped_or_opened_by_the_server(strip, opening):
    def policy(body):
        return f"{opening}Not <answer>Down</answer>.</think> {sokoban_solver(body).partition('</think>')[2]}"

    scores, transcripts, _ = over_http(policy, model_args="think_end_token=</think>" * strip, ragen={"rollouts": 1})
    assert (scores["success_rate"], scores["response_length"]) == (1, 2)
    assert ("Not <answer>" in transcripts[0].turns[0].kept) != strip


def test_cut_reasoning_is_no_answer_and_brings_an_early_warning(caplog):
    warned = []

    def policy(body):
        warned.append("use the task ragen_sokoban_long" in caplog.text)
        return "Maybe <answer>Up</answer> " + "hm " * 500

    scores, _, _ = over_http(policy, model_args="think_end_token=</think>", task="ragen_sokoban_paper")
    assert [scores[name] for name in ("success_rate", "cut_rate", "malformed_rate")] == [0, 1, 1]
    assert warned[32]  # by the end of the first turn
    assert caplog.text.count("replies were truncated") == 1


@pytest.mark.parametrize("chat", [False, True])
def test_token_entropy_from_top_logprobs_is_named_as_a_bound(chat):
    steps = [[math.log(0.5), math.log(0.25)], [0.0]]  # the first leaves a quarter to other tokens
    if chat:
        logprobs = {"content": [{"top_logprobs": [{"logprob": value} for value in step]} for step in steps]}
    else:
        logprobs = {"top_logprobs": [dict(enumerate(step)) for step in steps]}
    choice = {"index": 0, "logprobs": logprobs, **({"message": {"content": "a b"}} if chat else {"text": "a b"})}
    model = "local-chat-completions" if chat else "local-completions"
    scores, _, _ = over_http(
        lambda body: Raw(200, {"choices": [choice]}), model, "tokenizer_backend=none", ragen={"rollouts": 1}
    )
    assert scores["token_entropy"] == pytest.approx(1.5 * math.log(2) / 2)
    assert scores["record"]["token_entropy_method"] == "top-k lower bound"
    assert "cut_rate" not in scores  # this server does not say
