"""The policy for failing servers, through the judge's client."""

import asyncio
import time
from email.utils import formatdate

import pytest

from ragen_tasks.errors import ServerError
from ragen_tasks.remote import judge as chat
from ragen_tasks.remote import retries as remote
from ragen_tasks.remote.completions import neutral_sampling
from ragen_tasks.remote.judge import JudgeClient, JudgeSettings, NoAnswer
from ragen_tasks.remote.retries import Response, Server, SetupError, TransientError
from ragen_tasks.utils.secrets import hide, secrets_in
from support.chat_server import Raw, serve


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(chat, "FIRST_PAUSE", 0)
    monkeypatch.setattr(remote, "_SHORTEST_WAIT", 0.001)


def judge_at(url, **settings):
    return JudgeClient(JudgeSettings(url=url, model="m", **settings))


def ask(client):
    return asyncio.run(client.ask([{"role": "user", "content": "Hello"}]))


def in_turn(*replies):
    replies = iter(replies)
    return lambda body: next(replies)


@pytest.mark.parametrize(
    "response",
    [
        Raw(429, "Slow down."),
        Raw(429, "You exceeded your current quota, please check your plan and billing details. Retry in 20s."),
        Raw(500, "Context size has been exceeded."),
        Raw(502, ""),
        Raw(503, "Loading model"),
        Raw(200, {"error": {"code": 429}}),
    ],
)
def test_a_busy_or_restarting_server_is_waited_out_on_any_event_loop(response):
    with serve(in_turn("first", *[response] * 5, "second")) as server:
        client = judge_at(server.url)
        assert [ask(client), ask(client)] == ["first", "second"]


def test_a_server_that_never_answered_gets_only_its_attempts():
    with serve(lambda body: Raw(503, "")) as server, pytest.raises(NoAnswer, match="HTTP 503"):
        ask(judge_at(server.url))
    assert len(server.bodies) == chat.ATTEMPTS


def test_all_requests_share_the_wait_for_an_outage(monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE", 0.3)
    with serve(lambda body: Raw(503, "") if server.bodies[1:] else "up") as server:
        client = judge_at(server.url)
        ask(client)
        with pytest.raises(NoAnswer):
            ask(client)
        sent = len(server.bodies)
        with pytest.raises(NoAnswer):
            ask(client)
    assert len(server.bodies) == sent + 1


@pytest.mark.parametrize(
    "response",
    [
        *(Raw(status, "No.") for status in (401, 402, 403, 404, 405)),
        Raw(400, "Your credit balance is too low to access the Anthropic API."),
        Raw(429, {"error": {"code": "insufficient_quota"}}),
        Raw(200, {"error": {"code": 402, "message": "Pay."}}),
    ],
)
def test_a_wrong_setup_is_not_retried(response):
    with serve(lambda body: response) as server, pytest.raises(SetupError, match="refuses this run"):
        ask(judge_at(server.url))
    assert len(server.bodies) == 1


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("0.5", 0.5), ("date", 60), ("soon", None), (None, None)])
def test_retry_after_is_seconds_or_a_date(header, seconds):
    header = formatdate(time.time() + 60, usegmt=True) if header == "date" else header
    with pytest.raises(TransientError) as raised:
        Server("http://127.0.0.1").check(Response(429, "", header))
    assert raised.value.retry_after == (seconds and pytest.approx(seconds, rel=0.2))


def test_a_reasoning_model_gets_the_parameters_that_it_takes(caplog):
    def policy(body):
        if "max_tokens" in body:
            return Raw(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return Raw(400, "'temperature' does not support 0 with this model.") if "temperature" in body else "7"

    with serve(policy) as server:
        client = judge_at(server.url, max_tokens=9)
        assert [ask(client), ask(client)] == ["7", "7"]
    assert len(server.bodies) == 3 + 1
    assert {key: server.bodies[-1][key] for key in server.bodies[-1].keys() - {"messages", *neutral_sampling("")}} == {
        "model": "m",
        "max_completion_tokens": 9,
    }
    assert caplog.text.count("max_tokens is sent as max_completion_tokens and temperature is dropped") == 1


def test_a_change_that_does_not_help_is_not_kept():
    with serve(in_turn(*[Raw(400, "Flagged: a question on body temperature.")] * 2, "fine")) as server:
        client = judge_at(server.url)
        with pytest.raises(ServerError, match="Flagged"):
            ask(client)
        ask(client)
    assert ["temperature" in body for body in server.bodies] == [True, False, True]


def test_no_error_shows_a_key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "in-header")
    monkeypatch.setenv("QUERY", "in/query")
    with serve(lambda body: Raw(400, "Bad: /v1?key=in%2Fquery in/query in-header")) as server:
        client = judge_at(f"{server.url}?key=$QUERY")
        with pytest.raises(ServerError) as raised:
            ask(client)
    assert (
        str(raised.value)
        == f"The model at {server.url}/chat/completions?key=*** failed: HTTP 400: Bad: /v1?key=*** *** ***"
    )


def test_addresses_lose_their_user_and_query_values():
    url = "https://me:hunter22@host/v1?a=1&token"
    said = f"{url} refused hunter22, or Basic bWU6aHVudGVyMjI=, 1 time"
    assert hide(said, secrets_in(url)) == "https://host/v1?a=***&*** refused ***, or Basic ***, 1 time"
