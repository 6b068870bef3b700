"""`agent`: the user's own loop, on the real `openai` client."""

import json
import random
import textwrap
import time
import tracemalloc

import pytest
from lm_eval.models.huggingface import HFLM

from ragen_tasks import load_task
from ragen_tasks.episode import Reply, Script, StopReason, rollout
from ragen_tasks.episode.agent.protocol import ApiError, BodyReader
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.episode.encoding import encode_prompt
from ragen_tasks.errors import InputError
from ragen_tasks.utils.seeds import derive_seed
from ragen_tasks.utils.threads import gather, run_blocking
from support import ROOT
from support.chat_server import Raw, serve
from support.evaluation import evaluate, over_http
from support.own_code import QUESTION, Answering, own_task, played
from support.templates import tokenizer_with

AGENTS = ROOT / "examples/agents"
HEAD = """
import asyncio, json, time, openai, pydantic

def user(text):
    return [{"role": "user", "content": text}]

async def agent(session):
    client = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key)

    async def say(messages, **options):
        return (await client.chat.completions.create(model=session.model, messages=messages, **options)).choices[0]

"""
RETRYING = "while True:\n    try: await say({})\n    except Exception: pass"


def agent_task(folder, body, setup="", **keys):
    return own_task(folder, HEAD + textwrap.indent(textwrap.dedent(body), "    ") + setup, agent="own.py:agent", **keys)


def under_agent(folder, body, answer=lambda prompt: "Tromvik", policy=Answering, **keys):
    policy = policy(answer)
    return played(agent_task(folder, body, **keys), policy), policy


class ChatApi(Answering):
    takes_options = True


def in_turn(*replies):
    left = iter(replies)
    return lambda prompt: next(left)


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
        for prompt in policy.prompts:  # as in stored caches
            assert prompt.key == derive_seed(json.dumps([prompt.messages, prompt.tools], sort_keys=True), 1)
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


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_responses_api_streams_valid_events_and_gives_the_contexts_of_chat_completions(tmp_path, is_stored):
    body = f"""
        options = {{"model": "any", "instructions": "Be brief."}}
        options["tools"] = [{{"type": "function", **tool["function"]}} for tool in session.tool_schemas]
        valid = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python
        stream = await client.responses.create(input="Go", stream=True, **options)
        events = [valid(event.to_dict()) async for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type.endswith(".delta")]
        assert deltas == ["Hm.", "Looking.", '{{"query": "mill"}}', '{{"query": "dam"}}']
        first, results = events[-1].response, []
        for call in first.output[2:]:
            found = await session.tools[call.name](**json.loads(call.arguments))
            results.append({{"type": "function_call_output", "call_id": call.call_id, "output": found}})
        if {is_stored}:
            options |= {{"previous_response_id": first.id, "input": results}}
        else:
            options["input"] = [*user("Go"), *first.output, *results]
        Town = pydantic.create_model("Town", town=str)
        async with client.responses.stream(text_format=Town, **options) as stream:
            return (await stream.get_final_response()).output_parsed
    """
    calls = "".join(write_call("search", {"query": query}) for query in ("mill", "dam"))
    replies = in_turn(f"<think>Hm.</think>Looking.{calls}", '{"town": "Tromvik"}')
    transcript, policy = under_agent(tmp_path, body, replies, ChatApi, system="Mine.")
    assert (transcript.failure, transcript.answer, transcript.metrics["searches"]) == (None, "Tromvik", 2)
    system, asked, reply, *results = policy.prompts[1].messages
    assert (system["content"], asked["content"], reply["content"]) == ("Mine.\n\nBe brief.", "Go", "Looking.")
    assert [call["id"] for call in reply["tool_calls"]] == [result["tool_call_id"] for result in results]
    assert [result["content"][:7] for result in results] == ["[1] Mil", "[1] Dam"]
    assert list(policy.prompts[1].options["response_format"]["json_schema"]["schema"]["properties"]) == ["town"]
    assert transcript.turns[1].agent_call.messages == results


def test_a_truncated_response_is_incomplete(tmp_path):
    body = "return [event.type async for event in await client.responses.create(input='a', stream=True)][-1]"
    assert under_agent(tmp_path, body, lambda prompt: Reply("Trom", cut=True))[0].answer == "response.incomplete"


SCHEMA = {"type": "json_schema", "json_schema": {"name": "Town", "schema": {"required": ["town_name"]}}}
NAMED = {"type": "function", "function": {"name": "search"}}


@pytest.mark.parametrize(
    ("options", "in_words"),
    [
        ({"response_format": SCHEMA}, '"required": ["town_name"]'),
        ({"response_format": {"type": "json_object"}}, "one JSON object"),
        ({"tool_choice": "required"}, "a call of one of your tools"),
        ({"tool_choice": "none"}, "without calling"),
        ({"tool_choice": NAMED}, "a call of search"),
    ],
)
def test_an_api_gets_the_agents_demands_as_options_and_a_local_model_in_words(tmp_path, options, in_words):
    body = f"return (await say(user('a'), tools=session.tool_schemas, **{options})).finish_reason"
    reply = write_call("search", {"query": "mill"})
    (_, api), (transcript, local) = (under_agent(tmp_path, body, in_turn(reply), own) for own in (ChatApi, Answering))
    assert (api.prompts[0].options, api.prompts[0].messages[0]["content"]) == (options, "a")
    assert in_words in local.prompts[0].messages[0]["content"] and not local.prompts[0].options
    assert transcript.context(0) == local.prompts[0].messages
    assert transcript.answer == ("stop" if options.get("tool_choice") == "none" else "tool_calls")


def test_allowed_tools_are_the_only_ones_shown(tmp_path):
    body = """
        tools = [{"type": "function", "name": name} for name in "ab"]
        choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
        await client.responses.create(input="a", tools=tools, tool_choice=choice)
    """
    [prompt] = under_agent(tmp_path, body, policy=ChatApi)[1].prompts
    assert ([tool["function"]["name"] for tool in prompt.tools], prompt.options) == (["b"], {"tool_choice": "required"})


@pytest.mark.parametrize(
    ("result", "keys", "answer"),
    [
        ("parsed", {}, "17"),
        ("{'why': 'It is.', 'answer': {'number': parsed.number}}", {}, "17"),
        ("{'from': [parsed], 'to': 'Tromsø'}", {"outcome": "own.py:f"}, '{"from": [{"number": 17}], "to": "Tromsø"}'),
        ("[parsed, parsed]", {}, None),
        ("{'answer': client}", {}, None),
    ],
)
def test_a_typed_result_is_the_answer(tmp_path, result, keys, answer):
    body = f"""
        Berth = pydantic.create_model("Berth", number=int)
        response = await client.chat.completions.parse(model="m", messages=user("a"), response_format=Berth)
        parsed = response.choices[0].message.parsed
        return {result}
    """
    outcome = "def f(transcript, instance): return 1"
    transcript, _ = under_agent(tmp_path, body, in_turn('```json\n{"number": 17}\n```'), setup=outcome, **keys)
    assert transcript.answer == answer
    assert transcript.failure is None if answer else "or in a field `answer`" in transcript.failure


TEAM = [
    {"role": "system", "content": "rule-1"},
    {"role": "developer", "content": "rule-2"},
    {"role": "user", "name": "name-3", "content": "said-4"},
    {"role": "user", "name": "name-5", "content": "said-6"},
    {"role": "system", "content": "rule-7"},
    {"role": "assistant", "name": "name-8", "content": "said-9"},
    {"role": "system", "content": "rule-a"},
    {"role": "user", "content": "said-b"},
]
SKIPS = "{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.role }} {{ m.content }} {% endfor %}"
SHOWS_ALL = "{% for m in messages %}{{ m.role }} {{ m.name }} {{ m.content }} {% endfor %}"


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3_6", "gemma3", "mistral_nemo", "llama3_1", SKIPS, SHOWS_ALL, None]
)
def test_later_system_messages_and_names_reach_the_model_under_any_template(tmp_path, template):
    is_named = template not in (SKIPS, SHOWS_ALL, None)
    tokenizer = tokenizer_with(template if is_named else "qwen2_5")
    tokenizer.chat_template = tokenizer.chat_template if is_named else template

    class Local(Answering):
        def encode(self, messages, tools=()):
            return encode_prompt(messages, tokenizer, {}, tools=tools)

    transcript, policy = under_agent(tmp_path, f"await say({TEAM})", policy=Local)
    assert transcript.failure is None
    [prompt] = policy.prompts
    words = [word for message in TEAM for word in (message.get("name"), message["content"]) if word]
    assert all(word in prompt.text for word in words[:2])  # Mistral's moves these to the last message
    assert sorted(words[2:], key=prompt.text.index) == words[2:]
    systems = sum(message["role"] == "system" for message in prompt.messages)
    assert systems == (1 if template in ("qwen3_6", "gemma3", "mistral_nemo", SKIPS) else 4)
    assert any("name" in message for message in prompt.messages) == (template == SHOWS_ALL)


def test_a_chat_api_gets_the_agents_messages_and_its_own_ids_and_reasoning_back(tmp_path):
    body = f"""
        messages, ids = {TEAM}, set()
        for _ in range(5):
            said = (await say(messages, tools=session.tool_schemas, response_format={SCHEMA})).message
            messages.append(said.model_dump(include={{"role", "content", "tool_calls"}}))
            for call in said.tool_calls or ():
                ids.add(call.id)
                messages.append({{"role": "tool", "tool_call_id": call.id, "content": "Found."}})
            messages += [] if said.tool_calls else user("Go on.")
        return len(ids)
    """
    call = {"id": "always_this", "type": "function", "function": {"name": "search", "arguments": '{"query": "a"}'}}
    said = [{"content": None, "tool_calls": [call]}] * 2 + [{"content": "Yes."}] * 3
    said = [{"role": "assistant", **own, "reasoning_details": [number]} for number, own in enumerate(said)]
    replies = iter(said)
    agent_task(tmp_path, body)
    options = {"task": "own", "include_path": str(tmp_path), "limit": 1, "ragen": {"check_server": False}}
    _, [transcript], bodies = over_http(lambda body: Raw(200, {"choices": [{"message": next(replies)}]}), **options)
    messages = bodies[-1]["messages"]
    assert (transcript.answer, bodies[-1]["response_format"]) == ("2", SCHEMA)
    assert messages[:8] == [TEAM[0], {**TEAM[1], "role": "system"}, *TEAM[2:]]
    assert messages[8::2] == said[:4]
    assert [message.get("tool_call_id") for message in messages[9::2]] == ["always_this"] * 2 + [None] * 2
    assert [len(turn.agent_call.messages) for turn in transcript.turns[1:]] == [1] * 4


def test_a_body_is_read_alike_whatever_came_before_it():
    rng, reader, history = random.Random(0), BodyReader(), []
    texts = ["a", "]}", '"messages": [', "Tromsø 🌉"]
    for _ in range(500):
        del history[rng.choice([len(history)] * 4 + [0, -1]) :]
        history += [{"content": rng.choice(texts), "input": [1]} for _ in range(rng.randrange(3))]
        others = [("model", rng.choice(texts)), ("tools", [rng.choice([{}, {"messages": [2]}])])]
        fields = dict(rng.sample([(rng.choice(["messages", "input"]), history), *others], 3))
        body = json.dumps(fields, **rng.choice([{}, {}, {"indent": 1}, {"ensure_ascii": False}])).encode()
        assert reader.read(body) == fields
        with pytest.raises(ApiError):
            reader.read(rng.choice([body[: rng.randrange(len(body))], b"[%b]" % body]))


def test_a_long_episode_reads_and_holds_each_message_once(tmp_path):
    body = """
        import aiohttp
        messages = []
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {session.api_key}"}) as http:
            while True:
                messages += user(f"{len(messages)} " + "<b> " * 250)
                async with http.post(f"{session.base_url}/chat/completions", json={"messages": messages}) as response:
                    messages.append((await response.json())["choices"][0]["message"])
    """
    seconds, held = [], []

    def replies():
        for number in range(200):
            if number == 150:
                tracemalloc.start()
            seconds.append(time.thread_time())
            yield "Yes."
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    transcript = played(agent_task(tmp_path, body, max_turns=201), Script(replies()))
    assert len(transcript.turns) == 200
    assert (seconds[149] - seconds[99]) / 50 < 0.01
    assert held[0] < 2_500_000  # a copy of each of these 50 contexts would take 9 MB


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
        ("return {'town': 'Oslo', 'sure': True}", StopReason.FAILED, "returned a dict"),
        ("await say(user('a'), n=2)", StopReason.FAILED, "n: Input should be 1"),
        ("await say(user([{'type': 'image_url'}]))", StopReason.FAILED, "messages.0.content.0.type"),
        ("await client.embeddings.create(model='m', input='a')", StopReason.FAILED, "Post to /v1/chat/completions or"),
        ("await client.responses.create(input=[{'type': 'item_reference'}])", StopReason.FAILED, "input.0: items of"),
        ("await client.responses.create(input=[{'type': 'function_call'}])", StopReason.FAILED, "input.0 is no"),
        ("await client.responses.create(input='a', tools=[{'type': 'web_search'}])", StopReason.FAILED, "tools.0.type"),
        ("await client.responses.create(input='a', previous_response_id='r')", StopReason.FAILED, "no response r"),
        ("raise asyncio.CancelledError", StopReason.FAILED, "CancelledError"),
        ("client.api_key = 'another'\nawait say(user('a'))", StopReason.FAILED, "AuthenticationError"),
    ],
)
def test_limits_are_the_apis_errors_and_a_crash_costs_its_episode(tmp_path, monkeypatch, body, reason, cause):
    monkeypatch.setattr("ragen_tasks.episode.agent.run.MAX_REFUSALS", 3)
    transcript, policy = under_agent(tmp_path, body, max_turns=3)
    assert (transcript.stop_reason, transcript.success) == (reason, False)
    assert cause in transcript.failure if cause else transcript.failure is None
    assert len(policy.prompts) == (3 if reason is StopReason.TURN_LIMIT else int("{}['x']" in body))


@pytest.mark.parametrize("hang", ["await asyncio.sleep(60)", "while True: time.sleep(0.01)"])
def test_an_agent_that_hangs_costs_its_episode(tmp_path, hang):
    transcript, _ = under_agent(tmp_path, hang, step_timeout=0.3)
    assert transcript.failure == "the agent made no call and did not return for 0.3 s (step_timeout)"


def test_agents_and_tools_share_a_client_that_their_module_keeps(tmp_path):
    setup = """
import aiohttp, functools
shared = functools.cache(aiohttp.ClientSession)

async def ask(url: str):
    "Asks a service."
    async with shared().post(url, json={"messages": user("a")}) as response:
        return (await response.json())["choices"][0]["message"]["content"]
"""
    with serve(lambda body: "x") as service:
        body = f"""
            found = await ask({service.url!r}) + await session.tools["ask"]({service.url!r})
            if (await say(user("a"))).message.content == "Close.":
                await shared().close()
            return found
        """
        task = agent_task(tmp_path, body, setup, tools=["own.py:ask"])
        assert [played(task, [reply]).answer for reply in ("a", "b", "Close.")] == ["xx"] * 3


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_client_that_was_never_closed_costs_no_other_connection(tmp_path):
    body = """
        import gc, socket
        await say(user("a"))
        client = None
        gc.collect()  # which frees the descriptor now, and closes the client later
        pairs, heard = [socket.socketpair() for _ in range(32)], set()
        loop, ends = asyncio.get_running_loop(), [end for pair in pairs for end in pair]
        for end in ends:
            loop.add_reader(end, heard.add, end)
        await asyncio.sleep(0.1)
        for end in ends:
            end.send(b"x")
        await asyncio.sleep(0.1)
        for end in ends:
            loop.remove_reader(end)
            end.close()
        return len(heard)
    """
    assert under_agent(tmp_path, body)[0].answer == "64"


@pytest.mark.parametrize(
    "trouble",
    [
        "time.sleep(600)",
        "while True: pass",
        "await asyncio.gather(blocking(600))",
        "await asyncio.gather(*(asyncio.to_thread(time.sleep, 8) for _ in range(40)))",
    ],
)
def test_an_agent_that_blocks_the_event_loop_costs_no_other_episode(tmp_path, trouble):
    body = f"""
        async def blocking(seconds):
            time.sleep(seconds)

        if (await say(user("a"))).message.content == "Block.":
            {trouble}
        await asyncio.wait_for(asyncio.gather(asyncio.sleep(0.1), session.tools["wait"](0.1)), 1.5)
        await asyncio.to_thread(print)
        return (await say(user("b"))).message.content
    """
    setup = 'async def wait(seconds: float):\n    "Waits."\n    await asyncio.sleep(seconds)\n    return "Waited."'
    task = agent_task(tmp_path, body, setup, step_timeout=2, tools=["own.py:wait"], tool_timeout=1)
    policies = [Answering(lambda prompt: "Tromvik") for _ in range(3)]
    policies.append(Answering(lambda prompt: "Block.", lambda prompt: 0.05))
    *others, bad = run_blocking(gather(rollout(task.episode(QUESTION), policy) for policy in policies))
    assert "step_timeout" in bad.failure
    assert [(own.failure, own.success, own.turns[0].observation) for own in others] == [(None, True, "Waited.")] * 3


def test_a_tool_that_blocks_the_event_loop_does_not_wait_for_the_call_that_it_holds_up(tmp_path):
    body = """
        await say(user("a"))
        return await session.tools["rest"](int(session.prompt.count("Block")))
    """
    setup = """
async def rest(blocks: int):
    "Rests."
    time.sleep(20) if blocks else await asyncio.sleep(0.4)
    return "Rested."
"""
    task = agent_task(tmp_path, body, setup, tools=["own.py:rest"], tool_timeout=1)
    plays = (
        rollout(task.episode({**QUESTION, "question": question}), Answering(lambda prompt: "a", lambda prompt, s=s: s))
        for question, s in [("Wait?", 0.3), ("Block?", 0.5)]
    )
    assert [own.answer for own in run_blocking(gather(plays))] == ["Rested.", "Error: rest gave no result in 1 s."]


def test_agents_that_each_block_for_a_while_use_only_their_own_time(tmp_path):
    body = "await say(user('a'))\ntime.sleep(0.4)\nawait asyncio.sleep(0.01)\nreturn 'Tromvik'"
    task = agent_task(tmp_path, body, step_timeout=1.5)
    transcripts = run_blocking(gather(rollout(task.episode(QUESTION), Script("a")) for _ in range(8)))
    assert [transcript.failure for transcript in transcripts] == [None] * 8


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


def test_an_agent_that_makes_one_move_a_request_gets_all_that_the_prompt_promises(tmp_path):
    body = "while True: await session.tools['answer']((await say(user('a'))).message.content)"
    keys = {"extends": "ragen_sokoban", "max_turns": 3, "max_actions_per_turn": 2}
    transcript, _ = under_agent(tmp_path, body, lambda prompt: "Left", **keys)
    assert "Turns: 3, with up to 2 actions a turn" in transcript.prompt
    assert [turn.actions for turn in transcript.turns] == [["Left"]] * 6
    assert [turn.observation.partition("Turn ")[2][:1] for turn in transcript.turns[:5]] == list("12233")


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
