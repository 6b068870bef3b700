"""`agent`: the user's own loop, on the real `openai` client."""

import random
import textwrap

import pytest
from lm_eval.models.huggingface import HFLM

from ragen_tasks import load_task
from ragen_tasks.episode import Reply, StopReason
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.errors import InputError
from support import ROOT
from support.chat_server import Raw, serve
from support.evaluation import evaluate, over_http
from support.own_code import QUESTION, Answering, own_task, played

AGENTS = ROOT / "examples/agents"
HEAD = """
import asyncio, time, openai

def user(text):
    return [{"role": "user", "content": text}]

async def agent(session):
    client = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key)

    async def say(messages, **options):
        return (await client.chat.completions.create(model=session.model, messages=messages, **options)).choices[0]

"""
RETRYING = "while True:\n    try: await say({})\n    except Exception: pass"


def under_agent(folder, body, answer=lambda prompt: "Tromvik", **keys):
    code = HEAD + textwrap.indent(textwrap.dedent(body), "    ")
    policy = Answering(answer)
    return played(own_task(folder, code, agent="own.py:agent", **keys), policy), policy


def test_the_transcript_rebuilds_every_request_whatever_order_they_end_in():
    task, outcomes = load_task(AGENTS / "researcher.yaml"), set()
    for seed in range(4):
        rng = random.Random(seed)
        policy = Answering(lambda prompt: f"mill {prompt.key}", lambda prompt, rng=rng: rng.random() / 20)
        transcript = played(task, policy)
        stored = transcript.model_validate_json(transcript.model_dump_json())
        assert [stored.context(number) for number in range(5)] == [prompt.messages for prompt in policy.prompts]
        assert [turn.agent_call.parent is None for turn in stored.turns] == [True, False, False, False, False]
        assert all(turn.calls[0].text == turn.reply for turn in stored.turns)  # the searches, and then the answer
        assert (stored.stop_reason, stored.metrics["searches"]) == (StopReason.FINISHED, 4)
        outcomes.add(frozenset(turn.reply for turn in stored.turns))
    assert len(outcomes) == 1


def test_tools_and_streaming_go_both_ways(tmp_path):
    body = """
        messages = user(session.prompt)
        async with client.chat.completions.stream(model="any", messages=messages, tools=session.tool_schemas) as stream:
            choice = (await stream.get_final_completion()).choices[0]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
        [call] = choice.message.tool_calls
        found = await session.tools[call.function.name](**__import__("json").loads(call.function.arguments))
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": found}]
        return (await say(messages, tools=session.tool_schemas, stop="!")).message.content
    """
    replies = iter(
        [f"<think>{write_call('x', {})}</think>Looking.{write_call('search', {'query': 'mill'})}", "Tromvik!?"]
    )
    transcript, policy = under_agent(tmp_path, body, lambda prompt: next(replies), system="Mine.")
    assert (transcript.failure, transcript.answer, transcript.score, transcript.success) == (None, "Tromvik", 1, True)
    system, _, reply, result = policy.prompts[1].messages
    assert (system["content"], reply["tool_calls"][0]["function"]["arguments"]) == ("Mine.", {"query": "mill"})
    assert result["content"].startswith("[1] Mill")
    assert [tool["function"]["name"] for tool in policy.prompts[1].tools] == ["search"]
    second = transcript.turns[1].agent_call
    assert (second.parent, second.shared, second.messages, second.tools) == (0, 3, [result], None)


def test_the_runs_settings_win_and_the_user_is_told_once(tmp_path, caplog):
    under_agent(tmp_path, "for _ in range(2): await say(user('a'), temperature=2, max_tokens=1, user='me')")
    assert [record.message.rpartition(": ")[2] for record in caplog.records if "win over" in record.message] == [
        "max_tokens, temperature."
    ]


@pytest.mark.parametrize(
    ("body", "reason", "cause"),
    [
        ("while True: await say(user('a'))", StopReason.TURN_LIMIT, None),
        (
            "for _ in 'abc': await say(user('a'))\nraise type('MaxTurnsExceeded', (Exception,), {})",
            StopReason.TURN_LIMIT,
            None,
        ),
        (RETRYING.format("user('a')"), StopReason.TURN_LIMIT, None),
        (RETRYING.format("user('a'), n=2"), StopReason.FAILED, "requests were refused: n: Input should be 1"),
        ("await say(user('a ' * 5000))", StopReason.CONTEXT_OVERFLOW, None),
        ("await say(user('a'))\n{}['x']", StopReason.CODE_ERROR, "the agent raised KeyError: 'x' (own.py, line 14)"),
        ("raise SystemExit", StopReason.FAILED, "SystemExit"),
        ("return {'answer': 1}", StopReason.FAILED, "returned a dict"),
        ("await say(user('a'), n=2)", StopReason.FAILED, "n: Input should be 1"),
        ("await say(user([{'type': 'image_url'}]))", StopReason.FAILED, "messages.0.content.0.type"),
        ("await client.responses.create(model='m', input='a')", StopReason.FAILED, "Use the chat completions API"),
        ("client.api_key = 'another'\nawait say(user('a'))", StopReason.FAILED, "AuthenticationError"),
    ],
)
def test_limits_are_the_apis_errors_and_a_crash_costs_its_episode(tmp_path, monkeypatch, body, reason, cause):
    monkeypatch.setattr("ragen_tasks.episode.agent.run.MAX_REFUSALS", 3)
    transcript, policy = under_agent(tmp_path, body, max_turns=3)
    assert (transcript.stop_reason, transcript.success) == (reason, False)
    assert cause in transcript.failure if cause else transcript.failure is None
    assert len(policy.prompts) == (3 if reason is StopReason.TURN_LIMIT else int("{}" in body))


@pytest.mark.parametrize("hang", ["await asyncio.sleep(60)", "while True: time.sleep(0.01)"])
def test_an_agent_that_hangs_costs_its_episode(tmp_path, hang):
    transcript, _ = under_agent(tmp_path, hang, step_timeout=0.3)
    assert transcript.failure == "the agent made no call and did not return for 0.3 s (step_timeout)"


def test_an_agent_can_recover_from_an_overflow_but_not_from_a_dead_server(tmp_path):
    body = """
        try:
            await say(user("a " * 5000))
        except openai.BadRequestError as error:
            assert error.code == "context_length_exceeded"
        try:
            await say(user("a"))
        finally:
            return "Tromvik"
    """
    recovered, _ = under_agent(tmp_path, body)
    assert (recovered.stop_reason, recovered.success) == (StopReason.FINISHED, True)
    failed, _ = under_agent(tmp_path, body, lambda prompt: Reply(failure="HTTP 503"))
    assert (failed.stop_reason, failed.failure, failed.success) == (StopReason.FAILED, "HTTP 503", False)


def test_an_agent_plays_a_game_within_its_actions(tmp_path):
    body = """
        for _ in range(50):
            seen = await session.tools["answer"]((await say(user(session.prompt))).message.content)
    """
    won, policy = under_agent(tmp_path, body, lambda prompt: "Right", extends="ragen_sokoban")
    assert (won.success, won.score, won.stop_reason) == (True, pytest.approx(10.8), StopReason.FINISHED)
    assert (len(policy.prompts), "<answer>" in won.prompt) == (2, False)
    flood = "for _ in range(50): await session.tools['answer']('Left')"
    stuck, _ = under_agent(tmp_path, flood, extends="ragen_sokoban", max_actions_per_turn=5)
    assert len(stuck.turns[0].actions) == 25


@pytest.mark.parametrize("keys", [{"memory": "stack"}, {"history": 1}, {"format": "tool_calls"}, {"num_fewshot": 1}])
def test_settings_of_the_built_in_loop_are_refused(keys):
    with pytest.raises(InputError, match="an `agent` writes its own contexts"):
        load_task(AGENTS / "researcher.yaml", **keys).episode(QUESTION)


def test_lm_eval_caches_an_agents_calls(tmp_path):
    with serve(lambda body: f"query {body['seed']}") as server:
        options = {"model_args": f"base_url={server.url},num_concurrent=8", "use_cache": str(tmp_path / "cache")}
        runs = [
            evaluate("local-chat-completions", "researcher", {"check_server": False}, str(AGENTS), **options)
            for _ in range(2)
        ]
    assert not runs[0][0]["record"].get("marks")  # its prompts shrink because it trims them
    first, second = ([sorted(turn.reply for turn in transcript.turns) for transcript in run] for _, run in runs)
    assert (first, len(server.bodies)) == (second, 10)


def test_sampling_on_hf_does_not_depend_on_timing(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu", batch_size=4)
    ragen = {"temperature": 1, "max_tokens": 6, "rollouts": 2}
    runs = [evaluate(model, "researcher", ragen, str(AGENTS))[1] for _ in range(2)]
    first, second = ([sorted(turn.reply for turn in transcript.turns) for transcript in run] for run in runs)
    assert first == second
    assert first[0] != first[1]


def test_smolagents_is_scored_by_lm_eval():
    [instance] = load_task("agentic_rag_mini").instances("validation")[:1]
    steps = iter([("search", {"query": instance["question"]}), ("final_answer", {"answer": instance["answers"][0]})])

    def respond(body):
        name, arguments = next(steps)
        message = {"tool_calls": [{"id": "x", "function": {"name": name, "arguments": arguments}}]}
        return Raw(200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]})

    scores, [transcript], bodies = over_http(respond, task="smol", include_path=str(AGENTS), limit=1)
    assert (scores["success_rate"], scores["searches"], len(transcript.turns)) == (1, 1, 2)
    assert "[1] " in bodies[1]["messages"][-1]["content"]
