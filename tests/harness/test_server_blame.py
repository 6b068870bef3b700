"""What a server says of the model's replies, and what it would do to them unasked."""

import json

import pytest

from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.harness.backends import Backend
from support.chat_server import Raw, openai_response, serve
from support.evaluation import Recorder, evaluate, over_http
from support.policies import sokoban_solver

ONCE = {"rollouts": 1}
NATIVE = {"task": "agentic_rag_mini", "ragen": {"format": "tool_calls", "max_turns": 2}}


def choice(finish, **message):
    return Raw(200, {"choices": [{"message": message, "finish_reason": finish}]})


@pytest.mark.parametrize(
    "response",
    [
        Raw(400, {"error": {"code": "tool_use_failed", "failed_generation": '<answer>x</answer>{"name": "search"'}}),
        Raw(500, {"error": "error parsing tool call: raw='search(x'"}),
        choice("malformed_function_call"),
    ],
)
def test_a_call_that_the_server_cannot_read_is_a_malformed_turn(response):
    scores, _, bodies = over_http(lambda body: response, **NATIVE)
    assert (scores["malformed_rate"], scores["failure_rate"], len(bodies)) == (1, 0, 4)


@pytest.mark.parametrize(
    "response",
    [
        choice("stop", content=None, refusal="I cannot help."),
        choice("content_filter", content="<answer>Up"),
        Raw(400, {"error": {"code": "content_filter"}}),
    ],
)
def test_a_refusal_is_a_malformed_turn(response):
    scores, *_ = over_http(lambda body: response, ragen=ONCE)
    assert (scores["success_rate"], scores["malformed_rate"], scores["failure_rate"]) == (0, 1, 0)


def test_a_refusal_of_anthropics_is_a_malformed_turn(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    response = Raw(200, {"content": [{"type": "text", "text": "<answer>Up</answer>"}], "stop_reason": "refusal"})
    scores, *_ = over_http(lambda body: response, "anthropic-chat-completions", ragen=ONCE)
    assert (scores["malformed_rate"], scores["failure_rate"]) == (1, 0)


@pytest.mark.parametrize("words", ["insufficient funds", "context length", "tool_use_failed"])
def test_an_error_that_quotes_the_conversation_is_not_taken_at_its_word(words):
    def policy(body):
        return Raw(400, f"Cannot take {body['messages'][0]['content']}")

    with pytest.raises(ServerError, match="episodes failed"):
        over_http(policy, ragen={**ONCE, "system": words})


def test_the_checkpoints_own_sampling_is_turned_off_where_a_server_has_it():
    *_, bodies = over_http(sokoban_solver, ragen=ONCE, gen_kwargs="top_p=0.9")
    assert [bodies[0][name] for name in ("top_p", "top_k", "min_p", "repetition_penalty")] == [0.9, -1, 0, 1]
    for refusal in ("Unknown parameter: top_k", "Bad request"):
        scores, _, bodies = over_http(
            lambda b, r=refusal: Raw(400, r) if "top_k" in b else sokoban_solver(b), ragen=ONCE
        )
        assert scores["success_rate"] == 1 and "imposed" not in str(scores["record"]["departures"])
        assert ("top_p" in bodies[-1]) == ("top_k" in refusal)


@pytest.mark.parametrize(("name", "value"), [("reasoning_effort", "high"), ("temperature", 0.1), ("top_k", 5)])
def test_a_parameter_of_the_users_own_is_never_dropped(name, value):
    def policy(body):
        return Raw(400, f"Unsupported parameter: {name}") if name in body else sokoban_solver(body)

    with pytest.raises(InputError, match=name):
        over_http(policy, ragen=ONCE, gen_kwargs=f"{name}={value}")


@pytest.mark.parametrize("shows_tools", [True, False])
def test_a_server_that_drops_the_tools_stops_the_run(shows_tools):
    def policy(body):
        response = openai_response(body, "Oslo")
        response.body["usage"]["prompt_tokens"] += shows_tools * len(json.dumps(body.get("tools")).split())
        return response

    if shows_tools:
        assert over_http(policy, limit=8, **NATIVE)[0]["searches"] == 0
    else:
        with pytest.raises(ServerError, match="does not show the model its tools"):
            over_http(policy, limit=8, **NATIVE)


def test_without_usage_the_context_is_limited_by_an_estimate():
    def policy(body):
        return choice("stop", content="<answer>Up</answer>")

    for limit, overflows in ((4096, 0), (500, 1)):
        scores, *_ = over_http(policy, ragen={**ONCE, "max_context_tokens": limit})
        assert (scores["overflow_rate"], scores["record"]["context_tokens"]) == (overflows, "estimated")


@pytest.mark.parametrize("change", ["none", "name", "replies", "unrepeatable"])
def test_a_cache_notices_another_model_behind_the_same_address(tmp_path, change):
    def policy(body):
        is_new = len(server.bodies) > 32
        text = {"replies": is_new, "unrepeatable": len(server.bodies)}.get(change)
        response = openai_response(body, f"<answer>{text}</answer>")
        return Raw(200, {**response.body, "model": "new" if is_new and change == "name" else "old"})

    with serve(policy) as server:
        options = {"model_args": f"base_url={server.url}", "use_cache": str(tmp_path / "cache"), "limit": 32}
        evaluate("local-chat-completions", "agentic_rag_mini", **options)
        if change in ("name", "replies"):
            with pytest.raises(InputError, match=r"another model\. Give --use_cache another path"):
                evaluate("local-chat-completions", "agentic_rag_mini", **options)
        else:
            assert evaluate("local-chat-completions", "agentic_rag_mini", **options)[0]["record"]["cached_calls"] == 32
    assert len(server.bodies) <= 32 + 8


@pytest.mark.parametrize("thinking", [None, False])
def test_a_template_is_told_of_thinking_only_if_the_user_has_said(thinking):
    lm = type("VLLM", (Recorder,), {"hf_chat_template": None, "enable_thinking": thinking})("")
    kwargs = Backend(lm, {"max_gen_toks": 1}, 9)._template_kwargs()
    assert kwargs.get("enable_thinking", "not defined") == ("not defined" if thinking is None else False)
