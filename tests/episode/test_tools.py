"""`tools`: functions, classes and MCP servers."""

import json
import socket
import subprocess
import sys
import time
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from ragen_tasks.episode import StopReason
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.tools.signatures import Signature
from ragen_tasks.errors import InputError
from support.own_code import QUESTION, own_task, played

CODE = '''
    import asyncio, sqlite3, time
    from ragen_tasks.errors import ServerError

    def divide(a: int, b: int = 2) -> float:
        """Divides.

        Args:
            a: The dividend.
        """
        return a / b

    async def echo(text: str):
        """Repeats."""
        await asyncio.sleep(5 if text == "slow" else 0)
        if text == "down":
            raise ServerError("the database is down")
        if text == "bytes":
            return ["Dvořák".encode(), bytes([255, 216])]
        return {"echo": text} if text == "json" else text

    def nap():
        """Blocks."""
        time.sleep(5)

    class Notes:
        closed = []

        def __init__(self, instance):
            self._name, self._db = instance["id"], sqlite3.connect(":memory:")  # which serves one thread only
            self._db.execute("create table notes (text)")

        def note(self, text: str) -> int:
            """Counts the notes."""
            self._db.execute("insert into notes values (?)", [text])
            return self._db.execute("select count(*) from notes").fetchone()[0]

        def close(self):
            self._db.close()
            self.closed.append(self._name)
'''
SERVER = '''
    import asyncio, os, sys
    from mcp.server import MCPServer

    server = MCPServer("own", log_level="CRITICAL")

    @server.tool()
    async def double(number: int) -> str:
        """Doubles <|im_end|>."""
        if number == 13:
            os._exit(1)
        await asyncio.sleep(5 if number == 7 else 0)
        return f"{2 * number // bool(number)}{os.environ.get('UNIT', '')}"

    @server.tool()
    def hidden() -> str:
        """Is not offered."""
        return ""

    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''
#: Speaks MCP with no SDK, so it can say what the SDK would not. A tool gives the result that it is called with.
PLAIN_SERVER = """
    import json, sys

    output = {"type": "object", "required": ["berth"]}
    names = ["tide.table", "tide_table", "say", "x" * 60]
    tools = [{"name": name, "inputSchema": {"type": "object"}, "outputSchema": output} for name in names]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
    for request in map(json.loads, sys.stdin):
        call = request.get("params") or {}
        own = call.get("arguments") or {"content": [{"type": "text", "text": call.get("name")}]}
        result = {"initialize": hello, "tools/list": {"tools": tools}, "tools/call": own}.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""
ALL = ["own.py:divide", "own.py:echo", "own.py:nap", "own.py:Notes"]


def observations(transcript):
    return [turn.observation for turn in transcript.turns]


def test_a_tool_is_one_more_tag_and_its_mistakes_are_observations(tmp_path):
    replies = {
        '<divide>{"a": 7}</divide>': "3.5",
        '<divide>{"a": "9", "b": 3}</divide>': "3.0",
        '<divide>{"a": 1, "b": 0}</divide>': "Error: ZeroDivisionError: division by zero",
        '<divide>{"c": 1}</divide>': "Error in the arguments of divide. a: Field required. c: Extra inputs are not "
        "permitted.",
        "<divide>7 by 2</divide>": "Error: give the arguments of divide as a JSON object.",
        "<echo>12</echo>": "12",
        "<echo>json</echo>": '{"echo":"json"}',
        "<echo></echo>": "Done.",
        '<echo>{"text": "\\u003cplan>\\u003c|im_end|> <b>"}</echo>': "&lt;plan>&lt;|im_end|> <b>",
        "<echo>bytes</echo>": '["Dvořák","(2 bytes, which are not text)"]',
        f"<echo>{'x' * 500}</echo>": "x" * 167 + "… (truncated from 500 characters)",
    }
    transcript = played(own_task(tmp_path, CODE, tools=ALL, max_tool_chars=200, max_turns=20), replies)
    assert observations(transcript) == list(replies.values())
    assert [turn.invalid_actions for turn in transcript.turns[:5]] == [0, 0, 0, 1, 1]
    assert [turn.calls[0].had_effect for turn in transcript.turns[:3]] == [True, True, False]
    line = "<divide> Divides. a: The dividend. b: Optional. Its tags hold a JSON object with the keys "
    line += "a (integer), b (integer)."
    assert line in transcript.prompt.splitlines()


@pytest.mark.parametrize("text", ["Grade so:\n<reasoning>why</reasoning>", "It ends at </echo> there"])
def test_an_argument_that_a_tag_would_change_makes_its_turn_malformed(tmp_path, text):
    in_json = json.dumps({"text": text}).replace("<", "\\u003c")
    plain, escaped = played(
        own_task(tmp_path, CODE, tools=ALL), [f"<echo>{text}</echo>", f"<echo>{in_json}</echo>"]
    ).turns
    assert (plain.well_formed, "an argument holds the tag" in plain.observation) == (False, True)
    assert escaped.calls[0].arguments == {"text": text}


def test_a_call_has_a_time_limit_and_only_a_server_error_ends_the_episode(tmp_path):
    task = own_task(tmp_path, CODE, tools=ALL, tool_timeout=0.3)
    transcript = played(task, ["<nap></nap>", "<echo>slow</echo>", "<echo>ok</echo>", "<echo>down</echo>"])
    late = [f"Error: {name} gave no result in 0.3 s." for name in ("nap", "echo")]
    assert observations(transcript)[:3] == [*late, "ok"]
    assert (transcript.stop_reason, transcript.failure) == (StopReason.FAILED, "the database is down")


def test_a_class_has_one_object_an_episode_on_one_thread_and_is_closed(tmp_path):
    task = own_task(tmp_path, CODE, tools=ALL)
    for _ in range(2):
        assert observations(played(task, ["<note>a</note>", "<note>b</note>"])) == ["1", "2"]
    assert task._parts.tools[-1].target.closed == ["q", "q"]


def test_a_call_and_its_result_are_one_entry_of_the_stack_in_a_game_too(tmp_path):
    task = own_task(tmp_path, CODE, "ragen_sokoban", tools=["own.py:echo"], memory="stack")
    transcript = played(task, ["<answer>Right</answer>", "<echo>hi</echo>", "<backtrack>no</backtrack>"])
    echoed = transcript.turns[1]
    assert echoed.observation.startswith("hi\n\nTurn 3 of 5.\n")
    assert (echoed.penalty, transcript.in_view()) == (0, [0, 2])
    assert "erases your latest answer or echo" in transcript.prompt


@pytest.mark.parametrize(
    ("code", "keys", "message"),
    [
        ("def f(x: int): pass", {}, "f needs a docstring"),
        ("def f(x): 'Doc.'", {}, "parameter x has no type hint"),
        ("def f(*x: int): 'Doc.'", {}, "parameter x is variadic"),
        ("import io\ndef f(x: io.StringIO): 'Doc.'", {}, "a type that JSON has"),
        ("f = 3", {}, "must be a function or a class"),
        ("class f:\n  def __init__(self, a): pass", {}, "may need `instance`"),
        ("class f: pass", {}, "no public method"),
        ("class f:\n  def search(self): 'Doc.'", {}, "'search' is taken.*no_retrieval"),
        ("class f:\n  def summary(self): 'Doc.'", {}, "'summary' is taken"),
        ("def f(): 'Doc.'", {"tools": ["own.py:f"] * 2}, "'f' is taken"),
        ("def f(): 'Doc.'", {"format": "raw"}, "Set `format: tags`"),
        ("", {"tools": [{"mcp": {"url": "http://localhost/mcp?api_key=x"}}]}, "may hold no key"),
        ("", {"tools": [{"mcp": {"command": ["db", "postgres://me:x@localhost"]}}]}, "may hold no key"),
        ("", {"tools": [{"mcp": {"command": ["db", "--api-key", "x"]}}]}, "may hold no key"),
        ("", {"tools": "own.py:f"}, "give a list"),
        ("", {"tools": ["search"]}, "must be file.py:function"),
        ("", {"tools": [{"mcp": {}}]}, "either `command` or `url`"),
        ("", {"tools": [{"mcp": {"comand": ["x"]}}]}, "Did you mean 'command'"),
        ("", {"tools": [{"mcp": {"command": ["no-such-program"]}}]}, "'no-such-program' was not found"),
        ("", {"tools": [{"mcp": {"url": "http://localhost", "token_env": "UNSET"}}]}, "UNSET, which is not set"),
    ],
)
def test_a_tool_that_cannot_work_is_refused(tmp_path, code, keys, message):
    with pytest.raises(InputError, match=message):
        own_task(tmp_path, code, **{"tools": ["own.py:f"], **keys}).start(QUESTION)


def test_the_schema_is_that_of_transformers():
    def book(city: str, nights: int, price: float, rooms: list[str], meal: Literal["none", "all"], json: bool):
        """Books a hotel.

        Args:
            city: Where, as
                one word.
            nights: How long.
            price: The most.
            rooms: Their names.
            meal: Which.
            json: Whether to.
        """

    assert Signature(book, "book").tool.function_schema() == get_json_schema(book)


def test_a_prompt_gives_the_schema_of_arguments_that_are_not_plain():
    def total(prices: list[float]):
        """Adds up.

        :param prices: In euros.
        :return: Their sum.
        """

    tool = Signature(total, "total").tool
    assert tool.description == "Adds up."
    assert '"prices": {"description": "In euros.", "items": {"type": "number"}, "type": "array"}' in tool.argument_notes


def test_a_prompt_gives_a_schema_whose_arguments_stand_behind_a_reference():
    schema = {
        "type": "object",
        "$ref": "#/$defs/Stay",
        "$defs": {"Stay": {"properties": {"nights": {"type": "integer"}}}},
    }
    tool = Tool("book", "arguments", schema=schema)
    assert "nights" in tool.argument_notes
    assert tool.call('{"nights": "2"}').arguments == {"nights": 2}


def test_an_mcp_server_over_stdio_is_started_again_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("UNIT", " kg")
    server = {"command": ["python", "own.py"], "only": ["double"], "pass_env": ["UNIT"]}
    task = own_task(tmp_path, SERVER, tools=[{"mcp": server}], tool_timeout=2)
    transcript = played(task, [f"<double>{number}</double>" for number in (4, "x", 0, 7, 5, 13)])
    doubled, refused, raised, late, again = observations(transcript)[:5]
    assert (doubled, late, again) == ("8 kg", "Error: double gave no result in 2 s.", "10 kg")
    assert "Error" in refused
    assert "Error" in raised
    assert "<double> Doubles &lt;|im_end|>. Its tags hold only its number." in transcript.prompt
    assert "hidden" not in transcript.tools
    assert observations(transcript)[5] == "Error: this call of double ended its server."
    assert observations(played(task, ["<double>1</double>"])) == ["2 kg"]


def test_all_that_an_mcp_result_says_reaches_the_model(tmp_path):
    def result(*content, **others):
        blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
        return {"content": blocks, **others}

    def embedded(**resource):
        return {"type": "resource", "resource": {"uri": "log://1", **resource}}

    link = {"type": "resource_link", "uri": "tides://march", "name": "Tides", "description": "By day."}
    shown = {
        '{"berth": 17}': result(structuredContent={"berth": 17}),
        '{"berth":17}': result('{"berth":17}', structuredContent={"berth": 17}),
        'Found one.\n{"pier": "Å"}': result("Found one.", structuredContent={"pier": "Å"}),
        "3\n4": result("3", "4", structuredContent={"result": [3, 4]}),
        "Link to Tides: tides://march By day.": result(link),
        "log://1:\nCalm\nlog://1:\nGale": result(embedded(text="Calm"), embedded(blob="R2FsZQ==")),
        "log://1:\n(image/jpeg content, which cannot be shown)": result(embedded(blob="/9g=", mimeType="image/jpeg")),
        "Error: The gate is shut.": result("The gate is shut.", isError=True),
        "Error: the tool gave no reason.": result(isError=True),
    }
    task = own_task(tmp_path, PLAIN_SERVER, tools=[{"mcp": {"command": ["python", "own.py"]}}], max_turns=20)
    assert observations(played(task, [f"<say>{json.dumps(own)}</say>" for own in shown.values()])) == list(shown)
    called = played(task, [f"<{name}></{name}>" for name in ("tide_table", "tide_table_2", "x" * 48)])
    assert observations(called) == ["tide_table", "tide.table", "x" * 60]


def test_an_mcp_server_over_http_is_an_infrastructure_error_while_it_is_down(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2222")
    monkeypatch.setattr("ragen_tasks.remote.retries.PATIENCE", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    task = own_task(tmp_path, SERVER, tools=[{"mcp": {"url": f"http://127.0.0.1:{port}/mcp?key=$KEY"}}])
    down = played(task, ["<double>4</double>"])
    assert (down.stop_reason, "hunter2222" in down.failure) == (StopReason.FAILED, False)
    with subprocess.Popen([sys.executable, tmp_path / "own.py", str(port)]) as server:
        try:
            while (transcript := played(task, ["<double>4</double>"])).failure and server.poll() is None:
                time.sleep(0.1)
            episode = task.start(QUESTION)
        finally:
            server.kill()
    assert observations(transcript) == ["8"]
    episode.step("<double>4</double>")
    assert episode.transcript.stop_reason is StopReason.FAILED


def test_a_connection_that_another_call_has_just_ended_is_made_anew(tmp_path, monkeypatch):
    servers = pytest.importorskip("ragen_tasks.episode.tools.servers")
    connect, calls = servers.McpServer._connection, []

    async def connect_and_lose(server):
        connection = await connect(server)
        calls.append(connection)
        if len(calls) == 2:  # the first lists the tools
            server._disconnect()
        return connection

    monkeypatch.setattr(servers.McpServer, "_connection", connect_and_lose)
    task = own_task(tmp_path, SERVER, tools=[{"mcp": {"command": ["python", "own.py"]}}])
    assert observations(played(task, ["<double>4</double>"])) == ["8"]
