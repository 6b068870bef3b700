"""Servers that are small, choosy or careless, and what a run says of them."""

import json
import shutil
import signal
import threading
import time
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from lm_eval.loggers import EvaluationTracker
from sqlitedict import SqliteDict

from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.harness.run import Run
from ragen_tasks.remote.completions import is_overflow, largest_token_count
from ragen_tasks.remote.retries import Response
from ragen_tasks.results.marks import GRAVE
from support import ROOT
from support.chat_server import Raw, serve
from support.evaluation import Recorder, evaluate, over_http, random_player
from support.policies import sokoban_solver

ONCE = {"rollouts": 1}


@pytest.fixture(autouse=True)
def keys_and_short_waits(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-0123456789")
    monkeypatch.setattr("ragen_tasks.harness.backends.api.FIRST_WAIT", 0.001)


def completion(text, finish="stop", **usage):
    return Raw(200, {"choices": [{"message": {"content": text}, "finish_reason": finish}], "usage": usage})


def imposed(scores):
    departures = scores["record"]["departures"]
    return {key.removeprefix("imposed."): own["used"] for key, own in departures.items() if key.startswith("imposed.")}


@pytest.mark.parametrize(
    ("message", "count"),
    [
        ("The input token count (600) exceeds the maximum number of tokens allowed (512).", 600),
        ("Input tokens exceed the configured limit of 512 tokens.", 512),
        ("max_tokens must be at least 1, got -3.", 0),
        ("This model's maximum context length is 4,096 tokens. Request id 20261227.", 4096),
        ('{"message": "the request exceeds the available context size", "n_prompt_tokens": 300, "n_ctx": 512}', 512),
        ("prompt is too long: 301 tokens > 300 maximum", 301),
        ("This model's maximum prompt length is 512 but the request contains 700 tokens.", 700),
        ("`inputs` must have less than 512 tokens. Given: 600", 512),
        ("Please reduce the length of the messages or completion.", 0),
        ("Too many input tokens. Max input tokens: 512", 512),
        ("Range of input length should be [1, 512]", 0),
    ],
)
def test_overflow_wordings_and_their_counts(message, count):
    assert is_overflow(Response(400, message)) and not is_overflow(Response(500, message))
    assert largest_token_count(Response(400, message)) == count


@pytest.mark.parametrize("message", ["Your prompt was flagged.", "max_tokens is too large: 9000.", "Unknown model."])
def test_other_refusals_are_no_overflow(message):
    assert not is_overflow(Response(400, message))


@pytest.mark.parametrize(
    ("reply", "is_the_servers"),
    [
        (Raw(400, "Input tokens exceed the configured limit of 512 tokens."), True),
        (Raw(400, "max_tokens must be at least 1, got -3."), True),
        (Raw(400, "This model's maximum context length is 4096 tokens."), False),
        (completion("Hm", "length", prompt_tokens=200, completion_tokens=56), True),
        (completion("Hm", "length", prompt_tokens=4000, completion_tokens=96), False),
    ],
)
def test_an_overflow_stops_the_run_unless_the_tasks_limit_was_passed_and_is_not_cached(tmp_path, reply, is_the_servers):
    replies = [reply]
    with serve(lambda body: replies[0] or sokoban_solver(body)) as server:
        options = {"model_args": f"base_url={server.url}", "ragen": ONCE, "use_cache": str(tmp_path / "cache")}
        if is_the_servers:
            with pytest.raises(ServerError, match=r"context is smaller.*`check_server: false`"):
                evaluate("local-chat-completions", **options)
            options["ragen"] = {**ONCE, "check_server": False}
        scores, _ = evaluate("local-chat-completions", **options)
        assert (scores["overflow_rate"], scores["failure_rate"]) == (1, 0)
        assert ("server_context" in scores["record"]["departures"]) == is_the_servers
        replies[0] = None
        assert evaluate("local-chat-completions", **options)[0]["success_rate"] == 1


@pytest.mark.parametrize(
    "reply",
    [
        Raw(400, "Could not finish the message because max_tokens or model output limit was reached."),
        completion("Hm", "length", prompt_tokens="200", completion_tokens="400"),
        completion("Hm", "length", prompt_tokens=200, completion_tokens=1, total_tokens=600),
    ],
)
def test_a_reply_that_reached_our_limit_is_truncated(reply):
    scores, _, _ = over_http(lambda body: reply, ragen=ONCE, limit=1)
    assert [scores[name] for name in ("cut_rate", "overflow_rate", "failure_rate")] == [1, 0, 0]


def test_a_congested_llama_cpp_costs_no_episode():
    full = iter([Raw(500, {"error": {"code": 500, "message": "Context size has been exceeded."}})] * 5)
    scores, _, _ = over_http(lambda body: next(full, None) or sokoban_solver(body), ragen=ONCE)
    assert (scores["success_rate"], scores["failure_rate"]) == (1, 0)


def test_requests_that_overfill_the_cache_together_are_sent_fewer_at_a_time(monkeypatch):
    monkeypatch.setattr("ragen_tasks.remote.retries.LONGEST_PAUSE", 0.001)
    running, doomed = set(), set()

    def policy(body):  # as in llama.cpp, a request too many fails all that are running
        running.add(request := object())
        if len(running) > 2:
            doomed.update(running)
        time.sleep(0.2)
        running.remove(request)
        return Raw(500, "Context size has been exceeded.") if request in doomed else "Hm."

    scores, _, _ = over_http(policy, model_args="num_concurrent=8,timeout=3", ragen={"rollouts": 4, "max_turns": 1})
    assert doomed and scores["failure_rate"] == 0


def test_a_restart_between_two_tasks_is_waited_out():
    from lm_eval.models.openai_completions import LocalChatCompletion

    with serve(sokoban_solver) as server:
        model = LocalChatCompletion(base_url=server.url, max_retries=1)
        evaluate(model, ragen=ONCE)
    over = threading.Event()

    def restart():
        with serve(sokoban_solver, server.port):
            over.wait(60)

    threading.Timer(1, restart).start()
    try:
        assert evaluate(model, ragen=ONCE)[0]["success_rate"] == 1
    finally:
        over.set()


@pytest.mark.parametrize(
    ("model", "refusals", "changes"),
    [
        ("anthropic-chat-completions", {"temperature": "`temperature` is deprecated for this model."}, {}),
        ("local-chat-completions", {"seed": 'Invalid JSON payload received. Unknown name "seed"'}, {}),
        ("local-chat-completions", dict.fromkeys(["seed", "stop"], "This model takes neither seed nor stop."), {}),
        ("local-chat-completions", {"stop": "Bad request: seed=1, stop=[...], temperature=0.5"}, {}),
        (
            "openai-chat-completions",
            {"stop": "Unsupported parameter: 'stop'", "max_completion_tokens": "Unknown: max_completion_tokens"},
            {"max_completion_tokens": "sent as max_tokens"},
        ),
    ],
)
def test_a_refused_parameter_is_imposed_also_on_a_run_from_the_cache(tmp_path, caplog, model, refusals, changes):
    caplog.set_level("INFO", "lm_eval")

    def policy(body):
        return next((Raw(400, refusals[name]) for name in refusals if name in body), None) or sokoban_solver(body)

    with serve(policy) as server:
        options = {"model_args": f"base_url={server.url},model=m", "ragen": ONCE, "use_cache": str(tmp_path / "cache")}
        for cached in (0, 2):
            scores, _ = evaluate(model, **options)
            assert (scores["success_rate"], scores["record"]["cached_calls"]) == (1, cached)
            assert imposed(scores) == dict.fromkeys(refusals, "dropped") | changes
            assert ("2 of the 2 replies were reused" in caplog.text) == bool(cached)
    assert server.bodies[-1]["max_tokens"] == 400


def test_a_token_limit_whose_value_is_refused_is_never_dropped():
    with pytest.raises(ServerError, match="too large"):
        over_http(lambda body: Raw(400, "max_tokens is too large.") if "max_tokens" in body else "Hm.", ragen=ONCE)


def test_replies_that_an_earlier_release_cached_for_such_a_name_were_sampled_at_temperature_1(tmp_path):
    with serve(sokoban_solver) as server:
        options = {"model_args": f"base_url={server.url},model=o3", "use_cache": str(tmp_path / "c")}
        options["ragen"] = {**ONCE, "check_server": False}
        evaluate("openai-chat-completions", **options)
        with SqliteDict(tmp_path / "c_rank0.db", autocommit=True) as cache:
            for key, stored in list(cache.items()):
                cache[key] = json.dumps({name: json.loads(stored)[name] for name in ("text", "reply_tokens", "cut")})
        scores, _ = evaluate("openai-chat-completions", **options)
    assert (imposed(scores), len(server.bodies)) == ({"temperature": "set to 1", "stop": "dropped"}, 2)


def forgetful(body):
    return completion(f"Hm {body['seed']}.", prompt_tokens=[200, 250, 120, 170, 130][len(body["messages"]) // 2])


@pytest.mark.parametrize(
    ("policy", "settings", "marks"),
    [
        (random_player, {}, []),
        (sokoban_solver, {}, ["identical_rollouts"]),
        (sokoban_solver, {"temperature": 0}, []),
        (
            lambda body: completion(str(body["seed"]), completion_tokens=3010),
            {"max_turns": 1},
            ["replies_past_the_limit"],
        ),
        (forgetful, {}, ["shrinking_prompts"]),
        (forgetful, {"history": 1}, []),
        (lambda body: None, {}, ["empty_replies"]),
    ],
)
def test_what_came_back_is_checked(caplog, policy, settings, marks):
    if set(marks) & set(GRAVE):
        with pytest.raises(ServerError, match="`check_server: false`"):
            over_http(policy, ragen={"rollouts": 2, **settings})
        settings = {**settings, "check_server": False}
    scores, _, _ = over_http(policy, ragen={"rollouts": 2, **settings})
    assert list(scores["record"]["marks"]) == marks
    assert all(words in caplog.text for words in scores["record"]["marks"].values())


def test_the_gguf_backend_is_refused_with_the_fix():
    with pytest.raises(InputError, match="--model local-chat-completions"):
        over_http(None, "gguf")


def test_no_failure_holds_a_key_of_the_address_or_a_header(caplog):
    def policy(body):
        return (
            Raw(400, "No route for /v1?key=in-query with in-header")
            if body["seed"] == server.bodies[0]["seed"]
            else "Hm."
        )

    with serve(policy) as server:
        arguments = {"base_url": f"{server.url}?key=in-query", "header": {"X-Key": "in-header"}}
        _, [failed, _] = evaluate(
            "local-chat-completions", model_args=arguments, ragen={**ONCE, "max_failed_share": 0.6}
        )
    assert failed.failure == "HTTP 400: No route for /v1?key=*** with ***"


def test_no_record_holds_a_key_of_an_address():
    url = "http://127.0.0.1/retrieve?key=sesame"
    record = {"settings": {"env": {"retriever": url}}, "departures": {}}
    Run(None, None, {}, None, None, record).depart("env.retriever", "bm25", url)
    assert json.dumps(record).count("retrieve?key=***") == 2


def test_an_output_path_that_cannot_be_written_is_refused_before_any_call(tmp_path):
    (tmp_path / "file").touch()
    with serve(sokoban_solver) as server, pytest.raises(InputError, match="--output_path: cannot write to"):
        tracker = EvaluationTracker(output_path=str(tmp_path / "file" / "results"))
        evaluate("local-chat-completions", model_args=f"base_url={server.url}", evaluation_tracker=tracker)
    assert server.bodies == []


def test_an_edited_file_of_code_changes_the_digest(tmp_path):
    shutil.copytree(ROOT / "examples" / "tasks", tmp_path, dirs_exist_ok=True)
    code, digests = (tmp_path / "guess_number.py").read_text(), []
    for edit in ("", "", "EDITED = True\n"):
        (tmp_path / "guess_number.py").write_text(code + edit)
        scores, _ = evaluate(Recorder("50"), "guess_number", {"rollouts": 1}, str(tmp_path), limit=1)
        digests.append((scores["record"]["digest"], scores["samples"][0]["doc_hash"]))
    assert digests[0] == digests[1] and not set(digests[1]) & set(digests[2])


def test_bytes_that_keep_a_connection_alive_do_not_defeat_the_timeout():
    class Trickle(BaseRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                self.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n")
                for _ in range(200):
                    self.request.sendall(b"\n")
                    time.sleep(0.05)

    with ThreadingTCPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.handle_request).start()
        arguments = f"base_url=http://127.0.0.1:{server.server_address[1]},timeout=1,max_retries=1"
        with pytest.raises(ServerError, match="gave no answer in 1 s"):
            evaluate("local-chat-completions", model_args=arguments, ragen=ONCE, limit=1)


def test_ctrl_c_does_not_wait_for_the_reply_in_flight():
    stopped, waited_in_vain = threading.Event(), []

    def policy(body):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        waited_in_vain.append(not stopped.wait(20))

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with serve(policy) as server:
        with pytest.raises(KeyboardInterrupt):
            evaluate("local-chat-completions", model_args=f"base_url={server.url}", ragen=ONCE, limit=1)
        stopped.set()
    signal.signal(signal.SIGINT, usual)
    assert not any(waited_in_vain)
