"""`format: tool_calls`, on a script and on the chat APIs."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks import load_task
from ragen_tasks.episode import StopReason
from ragen_tasks.episode.chat.call_syntax import find_calls, write_call
from ragen_tasks.errors import InputError
from support import ROOT
from support.chat_server import Raw
from support.evaluation import Recorder, evaluate, over_http
from support.own_code import played

TEXT = st.text(st.characters(codec="utf-8")) | st.sampled_from(["</tool_call>", "<think>", '"}'])
VALUES = st.recursive(st.integers() | st.booleans() | st.none() | TEXT, st.lists, max_leaves=4)
CALLS = st.lists(st.tuples(st.sampled_from(["add", "get-x"]), st.dictionaries(TEXT, VALUES, max_size=3)), max_size=3)
PIECES = ["<tool_call>", "</tool_call>", '{"name": "search", "arguments": ', '{"query": ', '"mill"', "}", "[", "NaN"]
PIECES += ["<think>", "</think>", "<function=search>", "<parameter=query>", "\ud800", '"\\ud800"', "<|im_end|>", "x"]


def calls(*written):
    return "\n".join(write_call(name, arguments) for name, arguments in written)


def results(turn):
    return [call.result for call in turn.written_calls]


@given(written=CALLS, prose=st.sampled_from(["", "Let me see.\n"]), broken=st.sampled_from(["", "{oops"]))
def test_calls_are_read_as_verls_hermes_parser_reads_them(written, prose, broken):
    from verl.experimental.agent_loop.tool_parser import HermesToolParser

    text = prose + calls(*written) + (f"<tool_call>{broken}</tool_call>" if broken else "")
    parser = HermesToolParser(SimpleNamespace(decode=lambda *args, **kwargs: text))
    content, theirs = asyncio.run(parser.extract_tool_calls([0]))
    ours = find_calls(text)
    assert [(call.name, json.loads(call.arguments)) for call in theirs] == written
    if broken:  # verl carries out the others
        assert ours.unreadable and not ours.calls
    else:
        assert [(call.name, call.arguments) for call in ours.calls] == written
        assert ours.content.strip() == content.strip()


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), max_size=4))
def test_any_reply_leaves_a_context_that_can_be_stored_and_has_no_marker(replies):
    transcript = played(load_task("agentic_rag_mini", format="tool_calls"), replies)
    assert transcript.stop_reason is not StopReason.FAILED
    assert "<|im_end|>" not in json.dumps(transcript.context())
    assert transcript.model_validate_json(transcript.model_dump_json()) == transcript


def test_parallel_searches_a_pop_and_a_plain_answer():
    searches = calls(("search", {"query": "mill"}), ("fly", {}), ("search", {"q": 1}), ("search", {"query": "dam"}))
    summary = calls(("summary", {"facts": "Tromvik"}), ("search", {"query": "x"}))
    replies = [f"<think>Hm.</think>Looking.{searches}", "<tool_call>{", summary, "<think>Oslo?</think> Tromvik"]
    transcript = played(load_task("agentic_rag_mini", format="tool_calls", env={"top_k": 1}), replies)
    first, broken, summed, _ = transcript.turns
    mill, fly, wrong, dam = results(first)
    assert (mill, dam) == ("[1] Mill: The mill is in Tromvik.", "[1] Dam: The dam is in Oslo.")
    assert fly.startswith("Error: there is no tool fly")
    assert wrong.startswith("Error: search takes one argument")
    assert (first.kept, first.invalid_actions, broken.well_formed) == ("<think>Hm.</think>Looking.", 2, False)
    assert broken.observation.startswith("A call could not be read, so none was carried out: its JSON breaks off")
    assert [message["role"] for message in transcript.context(1)] == ["user", "assistant", *["tool"] * 4]
    assert (summed.popped, results(summed)[1].startswith("Not carried out")) == (2, True)
    assert (transcript.answer, transcript.success, transcript.metrics["searches"]) == ("Tromvik", True, 2)
    names = [schema["function"]["name"] for schema in transcript.tool_schemas]
    assert names == ["plan", "search", "backtrack", "summary"]


def test_a_games_moves_are_calls_and_the_last_result_shows_the_state():
    right = ("answer", {"action": "Right"})
    transcript = played(load_task("ragen_sokoban", format="tool_calls"), ["Right", calls(right, right)])
    prose, moved = transcript.turns
    assert (prose.penalty, moved.actions, transcript.success) == (-0.1, ["Right", "Right"], True)
    assert results(moved)[0] == "Done."
    assert "The game is over." in results(moved)[1]
    parameters = transcript.tool_schemas[0]["function"]["parameters"]
    assert parameters["properties"]["action"]["enum"] == ["Up", "Down", "Left", "Right"]


STEPS = [
    [("search", {"query": "Gannet"}), ("calculate", {"left": 5, "operation": "*", "right": 90})],
    [("summary", {"facts": "450 kg"})],
    [("to_pounds", {"kilograms": 450})],
]


def ledger_over(model, respond):
    steps = iter([*STEPS, []])
    options = {"task": "ledger", "include_path": str(ROOT / "examples/tools"), "limit": 1}
    scores, [transcript], bodies = over_http(lambda body: respond(next(steps)), model, "model=m", **options)
    assert (scores["success_rate"], scores["outcome"], scores["em"], scores["pops"]) == (1, 1, 0, 1)
    assert results(transcript.turns[0]) == ["[1] Gannet: The Gannet carries 5 crates of 90 kilograms each.", "450"]
    assert results(transcript.turns[2]) == ["992.1"]
    return bodies


def test_the_example_runs_on_openais_function_calling():
    def respond(step):
        made = [{"id": "x", "function": {"name": name, "arguments": json.dumps(values)}} for name, values in step]
        message = {"content": None, "tool_calls": made} if step else {"content": "992"}
        return Raw(200, {"choices": [{"message": message, "finish_reason": "tool_calls" if step else "stop"}]})

    body = ledger_over("local-chat-completions", respond)[1]
    _, _, reply, *answers = body["messages"]
    assert {"search", "calculate", "to_pounds", "summary"} < {tool["function"]["name"] for tool in body["tools"]}
    assert [json.loads(call["function"]["arguments"]) for call in reply["tool_calls"]] == [own for _, own in STEPS[0]]
    assert [(answer["role"], answer["tool_call_id"]) for answer in answers] == [
        ("tool", call["id"]) for call in reply["tool_calls"]
    ]


def test_the_example_runs_on_anthropics_tool_use(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")

    def respond(step):
        used = [{"type": "tool_use", "id": "x", "name": name, "input": values} for name, values in step]
        return Raw(200, {"content": used or [{"type": "text", "text": "992"}], "stop_reason": "end_turn"})

    body = ledger_over("anthropic-chat-completions", respond)[1]
    _, reply, answers = body["messages"]
    assert (body["system"], body["tools"][1]["input_schema"]["required"]) == (
        "You keep the books of a small harbour.",
        ["query"],
    )
    assert [(block["name"], block["input"]) for block in reply["content"]] == STEPS[0]
    assert [(block["type"], block["tool_use_id"]) for block in answers["content"]] == [
        ("tool_result", block["id"]) for block in reply["content"]
    ]


def test_a_backend_with_no_template_is_refused():
    with pytest.raises(InputError, match="Native tool calls need a chat API"):
        evaluate(Recorder(""), ragen={"format": "tool_calls"})
