"""Following an agent, and any episode with native calls."""

import json
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from ragen_tasks import load_task
from ragen_tasks.episode import Transcript, Turn
from ragen_tasks.episode.agent.tree import CallTree
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.report.calls import lanes
from ragen_tasks.results.marks import episode_signs
from support import ROOT
from support.own_code import Answering, own_task, played
from support.pages import drawn, open_episode, texts

TEAM = """
import asyncio, json, openai

DELEGATE = {"type": "function", "function": {"name": "delegate", "description": "Asks a\\\\nworker."}}

async def agent(session):
    client = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key)

    async def loop(role, task, schemas, tools):
        messages = [{"role": "system", "content": role}, {"role": "user", "content": task}]
        while True:
            response = await client.chat.completions.create(model="m", messages=messages, tools=schemas)
            said = response.choices[0].message
            if not said.tool_calls:
                return said.content
            calls = [(tools.get(own.function.name), json.loads(own.function.arguments)) for own in said.tool_calls]
            results = await asyncio.gather(*(tool(**args) if tool else asyncio.sleep(0, "?") for tool, args in calls))
            messages.append(said.model_dump(include={"role", "content", "tool_calls"}))
            for call, result in zip(said.tool_calls, results):
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    async def delegate(task):
        return await loop("Worker", f"Please: {task}", session.tool_schemas, session.tools)

    await session.tools["search"]("dam")
    return await loop("Boss", session.prompt, [DELEGATE], {"delegate": delegate})
"""


def team_member(prompt):
    role, task, *rest = (message["content"] for message in prompt.messages)
    if role == "Boss":
        calls = [("delegate", {"task": f'Find the "{thing}"'}) for thing in ("mill", "dam")] + [("fly", {})]
        return "Tromvik" if rest else "".join(write_call(*call) for call in calls)
    return f"Found {task[8:]}" if rest else write_call("search", {"query": task[17:]})


def test_workers_stand_under_the_call_that_started_them_and_results_beside_their_calls(page, tmp_path):
    task = own_task(tmp_path, TEAM, agent="own.py:agent", env={"top_k": 1})
    transcript = played(task, Answering(team_member, lambda prompt: 0.05 * ("dam" in prompt.messages[1]["content"])))
    assert episode_signs(transcript, 400)["shrinking"] == 0  # its contexts need not grow
    open_episode(page, tmp_path, transcript)
    assert texts(page, ".lane .label") == ["Context 1 ", *(f"↳ Context {n} started by step 1" for n in (2, 3))]
    assert [lane.locator("a").count() for lane in page.locator(".lane").all()] == [2, 2, 2]
    assert texts(page, ".call b, .call .bad, .call pre") == [
        *("delegate", 'task: Find the "mill"', 'Found Find the "mill"'),
        *("delegate", 'task: Find the "dam"', 'Found Find the "dam"'),
        *("fly", "?"),
    ]
    assert "\\" not in page.inner_text(".stage") and "Oslo" not in page.inner_text(".stage")
    page.keyboard.press("ArrowLeft")
    assert "The dam is in Oslo" in texts(page, ".call .returned")[0]  # it searched before any request
    page.click(".lane >> nth=2 >> a >> nth=0")
    [query, found] = texts(page, ".call pre")
    assert (query, "Oslo" in found) == ('query: "dam"', True)
    page.keyboard.press("ArrowRight")
    assert texts(page, ".news pre") == [found]


def test_a_call_is_recorded_on_the_turn_that_wrote_it(tmp_path):
    """Both workers have replied before either searches, and their replies hold the queries only in JSON's escapes."""
    code = TEAM.replace("            calls = [", "            await asyncio.sleep(0.05)\n            calls = [")
    transcript = played(own_task(tmp_path, code, agent="own.py:agent"), Answering(team_member))
    assert [[json.dumps(call.text) in turn.reply for call in turn.calls] for turn in transcript.turns[1:3]] == [
        [True]
    ] * 2


def places(transcript):
    return lanes(transcript, [transcript.context(number) for number in range(len(transcript.turns))])


def test_workers_that_code_starts_get_lanes_and_no_parent():
    rng = random.Random(0)
    policy = Answering(lambda prompt: f"mill {prompt.key}", lambda prompt: rng.random() / 50)
    found = places(played(load_task(ROOT / "examples/agents/researcher.yaml"), policy))
    assert sorted(place.lane for place in found) == [0, 0, 1, 1, 2]
    assert [place.started_by for place in found] == [None] * 5


SMOLAGENTS = """
from smolagents import OpenAIModel, ToolCallingAgent

def agent(session):
    model = OpenAIModel(session.model, api_base=session.base_url, api_key=session.api_key)
    helper = ToolCallingAgent([], model, name="helper", description="Helps.", verbosity_level=-1)
    return ToolCallingAgent([], model, managed_agents=[helper], verbosity_level=-1).run(session.prompt)
"""


def test_a_boss_whose_framework_rewrites_its_calls_keeps_its_lane(tmp_path):
    replies = [write_call("helper", {"task": "Find the mill."}), *[write_call("final_answer", {"answer": "Oslo"})] * 2]
    transcript = played(own_task(tmp_path, SMOLAGENTS, agent="own.py:agent"), replies)
    assert places(transcript) == [(0, None, None), (1, None, 0), (0, 0, None)]
    transcript.turns[2].agent_call.messages[-2]["content"] = "I asked."
    assert places(transcript)[2] == (2, None, None)  # and is not put under the helper whose answer it quotes


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.booleans()), min_size=1, max_size=14))
def test_conversations_are_told_apart_however_they_interleave_and_trim(moves):
    """A move is a speaker, who may have started it, and whether it trims its context. All share a system prompt."""
    tree, turns, contexts, latest, expected = CallTree(), [], {}, {}, []
    for number, (speaker, boss, trims) in enumerate(moves):
        parent = None if speaker in contexts else latest.get(boss)
        order = "Work." if parent is None else f"Order {parent}."
        context = contexts.get(speaker, [{"role": "system", "content": "You help."}])
        context = [*(context[:1] + context[-1:] if trims and speaker in contexts else context)]
        context.append({"role": "user", "content": order})
        answer = {"role": "assistant", "content": f"I say: Order {number}."}
        turns.append(Turn(reply="", kept="", well_formed=True, agent_call=tree.add(context, [], answer)))
        contexts[speaker] = [*context, answer]
        expected.append((list(contexts).index(speaker), latest.get(speaker), parent))
        latest[speaker] = number
    assert places(Transcript(task="t", instance="1", rollout=0, prompt="", turns=turns)) == expected


def test_parallel_native_calls_each_have_their_result(page, tmp_path):
    calls = [("search", {"query": "mill"}), ("fly", {"to": "Oslo"}), ("search", {"query": "dam"})]
    task = load_task("agentic_rag_mini", format="tool_calls", env={"top_k": 1})
    open_episode(page, tmp_path, played(task, ["Looking." + "".join(write_call(*call) for call in calls), "Tromvik"]))
    assert texts(page, ".answer, .call b, .call .bad") == ["Looking.", "search", "fly", "unknown tool", "search"]
    mill, fly, dam = texts(page, ".call .returned")
    assert ("Tromvik" in mill, "no tool fly" in fly, "Oslo" in dam, "Oslo" in mill) == (True, True, True, False)
    assert not drawn(page, ".schemas").is_visible() and texts(page, ".observation") == []
