"""One part is broken at a time, and the real lm-eval gives the true score or stops with the cause.

Each part has one run of 1,000 episodes. With EVERY_BREAKAGE=1 it has all four.
"""

import json
import os
import random
from contextlib import ExitStack

import pytest

from ragen_tasks.errors import InputError, ServerError
from support import ROOT, write_rows
from support.breakable import is_known, refuse, reply, trouble
from support.chat_server import Raw, serve
from support.evaluation import evaluate
from support.own_code import own_yaml

CODE = '''
    import json, os, re, sys, urllib.request
    sys.path.append({tests!r})
    from breakable import refuse, trouble

    HERE = os.path.dirname(__file__)

    def double(number: int) -> str:
        """Doubles."""
        trouble(HERE, "tool", refuse)
        trouble(HERE, "MCP server", lambda: os._exit(1))
        return f"It is {{2 * number}}"

    def outcome(transcript, instance):
        trouble(HERE, "outcome", refuse)
        return int(transcript.answer) == int(instance["answers"][0])  # which raises on "no idea"

    def agent(session):
        trouble(HERE, "agent", refuse)
        body = json.dumps({{"model": "m", "messages": [{{"role": "user", "content": session.prompt}}]}}).encode()
        headers = {{"Authorization": f"Bearer {{session.api_key}}"}}
        request = urllib.request.Request(f"{{session.base_url}}/chat/completions", body, headers)
        with urllib.request.urlopen(request) as got:
            return re.search(r">(\\d+)<", got.read().decode())[1]  # and so does this

    if __name__ == "__main__":
        from mcp.server import MCPServer
        server = MCPServer("own", log_level="CRITICAL")
        server.tool()(double)
        server.run()
'''
PARTS = ["tool", "MCP server", "judge", "retriever", "agent", "outcome", "model server"]
WAYS = ["raises", "hangs", "is slow", "dies and returns"]
CASES = [(part, way, 10) for part in PARTS for way in WAYS] + [
    (part, way, 1000)
    for number, part in enumerate(PARTS)
    for way in (WAYS if os.environ.get("EVERY_BREAKAGE") else [WAYS[1 + number % 3]])
]
#: What a stop must name. Any other run must reach a score.
STOPS = {(part, "raises"): "double" if part == "MCP server" else "out of order" for part in PARTS} | {
    ("agent", "dies and returns"): "it is down"
}


def service(folder, part, answer):
    def policy(body):
        try:
            trouble(folder, part, refuse)
        except Exception as error:
            return Raw(503 if isinstance(error, ConnectionError) else 500, str(error))
        return answer(body)

    return serve(policy)


def judge(body):
    case = json.loads(body["messages"][0]["content"].split("\n\n")[1])
    return "CORRECT" if case["answer"] in case["gold_answers"] else "INCORRECT"


def retrieve(body):
    hits = [[{"contents": f"Sum\nIt is {2 * int(query) if query.isdigit() else 0}"}] for query in body["queries"]]
    return Raw(200, {"result": hits})


@pytest.mark.parametrize(("part", "way", "size"), CASES)
def test_the_score_is_true_or_the_run_stops_with_the_cause(tmp_path, monkeypatch, part, way, size):
    if part == "MCP server":
        pytest.importorskip("mcp")
    for pause in ("harness.backends.api.FIRST_WAIT", "remote.judge.FIRST_PAUSE", "retrieval.client.FIRST_PAUSE"):
        monkeypatch.setattr(f"ragen_tasks.{pause}", 0.02)
    call = random.Random(f"{part} {way}").randrange(1, size // 2)
    plan = {"part": part, "way": way, "call": call, "seconds": 0.15 if size == 10 else 0.002}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    write_rows(tmp_path / "q.jsonl", [{"question": f"What is twice {n}?", "answer": 2 * n} for n in range(size)])

    with ExitStack() as stack:
        model = stack.enter_context(service(tmp_path, "model server", lambda body: reply(body["messages"])))
        other = stack.enter_context(service(tmp_path, part, judge if part == "judge" else retrieve))
        env = {"questions": "q.jsonl", "mode": "no_retrieval"}
        keys = {
            "tool": {"tools": ["own.py:double"], "tool_timeout": 1},
            "MCP server": {"tools": [{"mcp": {"command": ["python", "own.py"]}}], "tool_timeout": 1},
            "judge": {"outcome": "judge", "judge": {"url": other.url, "model": "m", "timeout": 2}},
            "retriever": {"env": {**env, "mode": "agent", "retriever": other.url, "timeout": 2}},
            "agent": {"agent": "own.py:agent", "step_timeout": 3},
            "outcome": {"outcome": "own.py:outcome", "step_timeout": 1},
        }.get(part, {})
        own_yaml(tmp_path, CODE.format(tests=str(ROOT / "tests/support")), **{"env": env, "max_turns": 3, **keys})
        options = {"model_args": f"base_url={model.url},num_concurrent=4,timeout=2", "bootstrap_iters": 0}
        try:
            scores, episodes = evaluate("local-chat-completions", "own", None, str(tmp_path), None, **options)
        except (InputError, ServerError) as stop:
            is_one_in_ten = (part, way, size) == ("agent", "hangs", 10)
            assert ("step_timeout" if is_one_in_ten else STOPS[part, way]) in str(stop)
            assert len(model.bodies) < 400
            return
    scored = [episode for episode in episodes if episode.stop_reason != "failed"]
    assert [episode.success for episode in scored] == [is_known(int(episode.instance)) for episode in scored]
    assert scores["success_rate"] == pytest.approx(0.9, abs=0.01)
    assert way != "raises" and (way == "hangs" or scores.get("tool_timeout_rate", 0) < 0.005)
