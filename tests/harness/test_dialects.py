"""What an API sends with a message goes back to it as it came, in each dialect."""

import json

import pytest
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

from ragen_tasks.errors import InputError
from ragen_tasks.harness.backends.dialects import ANTHROPIC, RESPONSES
from support import write_rows
from support.chat_server import Raw, serve
from support.evaluation import evaluate
from support.own_code import own_yaml

CODE = '''
    def depth(well: str) -> int:
        """Gives a well's depth."""
        return len(well)
'''
REQUEST = TypeAdapter(ResponseCreateParamsNonStreaming)
WELLS = ("Oru", "Tallin")


def chat(body):
    calls = [
        {"id": f"functions.depth:{place}", "type": "function", "function": {"name": "depth", "arguments": arguments}}
        for place, arguments in enumerate(json.dumps({"well": well}) for well in WELLS)
    ]
    calls[0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    asked = {"role": "assistant", "content": None, "reasoning_content": "Both wells.", "tool_calls": calls}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": depth} for call, depth in zip(calls, "36", strict=True)
    ]
    if body["messages"][1:] not in ([], [asked, *results]):
        return Raw(400, f"Not as it came: {body['messages'][1:]}")
    return Raw(200, {"choices": [{"message": {"content": "9"} if body["messages"][1:] else asked}]})


def anthropic(body):
    asked = [{"type": "thinking", "thinking": "Both wells.", "signature": "c2ln"}, {"type": "text", "text": "Asking."}]
    for place, well in enumerate(WELLS):
        asked += [{"type": "redacted_thinking", "data": well}]
        asked += [{"type": "tool_use", "id": f"toolu_{place}", "name": "depth", "input": {"well": well}}]
    results = [{"type": "tool_result", "tool_use_id": f"toolu_{at}", "content": depth} for at, depth in enumerate("36")]
    if body["messages"][1:] not in (
        [],
        [{"role": "assistant", "content": asked}, {"role": "user", "content": results}],
    ):
        return Raw(400, f"Not as it came: {body['messages'][1:]}")
    return Raw(200, {"content": [{"type": "text", "text": "9"}] if body["messages"][1:] else asked})


def said(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content, **fields}


def response(output, **fields):
    """Checked against OpenAI's own types."""
    head = {"id": "r", "object": "response", "created_at": 0, "model": "m", "tools": [], "tool_choice": "auto"}
    body = {**head, "parallel_tool_calls": True, "output": output, **fields}
    Response.model_validate(body)
    return Raw(200, body)


def check_request(body):
    own = {name: value for name, value in body.items() if name not in ("top_k", "min_p", "repetition_penalty")}
    assert own.keys() <= ResponseCreateParamsNonStreaming.__annotations__.keys()
    checked = REQUEST.validate_python(own)
    assert len(list(checked.get("tools", ()))) == len(body.get("tools", ()))  # which checks each


def responses(body):
    asked = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}]
    asked += [said("Asking.", phase="commentary")]
    for place, well in enumerate(WELLS):
        call = {"name": "depth", "arguments": json.dumps({"well": well})}
        asked += [{"type": "function_call", "id": f"fc_{place}", "call_id": f"call_{place}", **call}]
    results = [{"type": "function_call_output", "call_id": f"call_{at}", "output": own} for at, own in enumerate("36")]
    if body["input"][1:] not in ([], [*asked, *results]) or body["store"] or not body["include"]:
        return Raw(400, f"Not as it came: {body['input'][1:]}")
    return response([said("9")] if body["input"][1:] else asked)


@pytest.mark.parametrize(
    ("model", "path", "api"),
    [
        ("local-chat-completions", "chat/completions", chat),
        ("anthropic-chat-completions", "messages", anthropic),
        ("local-chat-completions", "responses", responses),
    ],
)
def test_reasoning_signatures_and_ids_go_back_also_from_the_cache(tmp_path, monkeypatch, model, path, api):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setattr("support.chat_server.anthropic_response", lambda body, policy: policy(body))
    write_rows(tmp_path / "q.jsonl", [{"question": "How deep are both wells together?", "answer": "9"}])
    with serve(api) as server:
        options = {"model_args": f"base_url={server.url}/{path},model=m", "use_cache": str(tmp_path / "calls")}
        for _ in range(2):
            env = {"questions": "q.jsonl", "mode": "no_retrieval"}
            own_yaml(tmp_path, CODE, env=env, tools=["own.py:depth"], format="tool_calls")
            scores, [transcript] = evaluate(model, "own", {"check_server": False}, str(tmp_path), **options)
            assert (scores["em"], scores["failure_rate"]) == (1, 0)
            assert "c2ln" in json.dumps(transcript.context(1))
    assert len(server.bodies) == 2
    if api is responses:
        check_request(server.bodies[1])


def test_a_responses_api_plays_a_game_and_tells_a_truncated_reply():
    usage = {"input_tokens": 90, "output_tokens": 400, "total_tokens": 490}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 390}}
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": usage}
    body = {**response([said("<answer>Up</answer>")]).body, **ending}
    with serve(lambda _: Raw(200, body)) as server:
        options = {"model_args": f"base_url={server.url}/responses,model=m", "gen_kwargs": "reasoning_effort=low"}
        _, [transcript] = evaluate(
            "local-chat-completions", ragen={"rollouts": 1, "max_tokens": 400}, limit=1, **options
        )
        with pytest.raises(InputError, match="Use --model local-chat-completions"):
            evaluate("local-completions", model_args=f"base_url={server.url}/responses,tokenizer_backend=None")
    turn, request = transcript.turns[0], server.bodies[1]
    assert (turn.actions, turn.prompt_tokens, turn.reply_tokens, turn.cut, turn.native) == (["Up"], 90, 400, True, None)
    assert (request["max_output_tokens"], request["reasoning"]) == (400, {"effort": "low"})
    assert request["input"][1] == {"role": "assistant", "content": "<answer>Up</answer>"}
    check_request(request)


def test_an_agents_options_in_the_words_of_the_responses_api():
    options = {
        "tool_choice": {"type": "function", "function": {"name": "depth"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}},
    }
    request = RESPONSES.write({"model": "m", "max_tokens": 9}, [{"role": "user", "content": "Hi"}], (), options)
    assert request["tool_choice"] == {"type": "function", "name": "depth"}
    assert request["text"] == {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}
    check_request(request)


def test_an_api_without_names_or_later_system_messages_gets_them_as_text():
    messages = [{"role": "user", "name": "Ada", "content": "Hi"}, {"role": "system", "content": "Be brief."}]
    assert RESPONSES.write({"max_tokens": 9}, messages, (), {})["input"] == [
        {"role": "user", "content": "Ada: Hi"},
        messages[1],
    ]
    [merged] = ANTHROPIC.write({}, messages, (), {})["messages"]
    assert [block["text"] for block in merged["content"]] == ["Ada: Hi", "Be brief."]
