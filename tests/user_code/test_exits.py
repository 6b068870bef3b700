"""The `lm_eval` command: what it leaves behind, and what it tells of its keys."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from ragen_tasks.cli import main
from support.chat_server import Raw, serve
from support.own_code import own_yaml

pytest.importorskip("mcp")

CODE = """
    import asyncio, os, pathlib, subprocess, time
    HERE = pathlib.Path(__file__).parent

    class Shell:
        def run(self, command: str):
            "Runs."
            subprocess.run(command, shell=True)

        def close(self):
            print("closed", file=open(HERE / "closed", "a"), flush=True)

    async def agent(session):
        await asyncio.to_thread(time.sleep, 600)

    if __name__ == "__main__":
        from mcp.server import MCPServer
        server = MCPServer("own", log_level="CRITICAL")

        @server.tool()
        async def ask(text: str) -> str:
            "Asks."
            if text == "hang":
                (HERE / "hung").touch()
                time.sleep(600)
            raise ValueError(os.environ["MCP_KEY"])

        server.run()
"""
MCP = {"mcp": {"command": ["python", "own.py", "--key=$MCP_KEY"], "pass_env": ["MCP_KEY"]}}


@contextmanager
def lm_eval(folder, model_args, *more, env=(), **options):
    command = [sys.executable, "-m", "lm_eval", "--model", "local-chat-completions", "--model_args", model_args]
    command += ["--tasks", str(folder / "own.yaml"), "--limit", "2", *more]
    variables = {**os.environ, "MCP_KEY": "s3cret-mcp-key", "OF_THE_TEST": str(folder), **dict(env)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(holds):
    deadline = time.monotonic() + 90
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def processes_in(folder):
    return [found for found in psutil.process_iter(["cwd"]) if found.info["cwd"] == str(folder)]


def test_sigterm_closes_the_tools_and_leaves_no_process(tmp_path):
    own_yaml(tmp_path, CODE, tools=["own.py:Shell", MCP], tool_timeout=600)
    replies = iter(["<run>sleep 600 & touch started; wait</run>", "<ask>hang</ask>"])
    with (
        serve(lambda body: next(replies)) as server,
        lm_eval(tmp_path, f"base_url={server.url},num_concurrent=2") as process,
    ):
        wait_until(lambda: (tmp_path / "started").exists() and (tmp_path / "hung").exists())
        assert len(processes_in(tmp_path)) >= 4
        (tmp_path / "closed").unlink()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert (tmp_path / "closed").read_text().count("closed") == 2
    wait_until(lambda: not processes_in(tmp_path))


def test_the_threads_of_an_agent_that_timed_out_do_not_delay_the_exit(tmp_path):
    own_yaml(tmp_path, CODE, agent="own.py:agent", step_timeout=0.5)
    with serve(lambda body: "x") as server, lm_eval(tmp_path, f"base_url={server.url}") as process:
        assert "the agent made no call" in process.communicate(timeout=90)[0]


def test_results_that_cannot_be_saved_are_an_error_that_gives_the_score(tmp_path):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    own_yaml(tmp_path)
    with (
        serve(lambda body: "<answer>x</answer>") as server,
        lm_eval(tmp_path, f"base_url={server.url}", "--output_path", "out", preexec_fn=fill_the_disk) as process,
    ):
        output = process.communicate()[0]
    assert process.returncode == 1 and "success 0.0%" in output and "File too large" in output
    assert "To see every episode" not in output


def test_no_key_is_in_any_output_file_or_page(tmp_path):
    names = ["JUDGE_API_KEY", "JUDGE_URL_KEY", "RETRIEVER_KEY", "OPENAI_API_KEY", "OPENAI_ORG_ID"]
    env = {name: f"s3cret-{name.lower()}" for name in names} | {"OPENAI_CUSTOM_HEADERS": "X-Own: s3cret-header"}

    def model(body):
        steps = ["<ask>a</ask>", "<search>b</search>", "<answer>s3cret-in-arguments</answer>"]
        return steps[len(body["messages"]) // 2]

    def judge(body):  # it refuses one answer, and repeats what it was sent
        return Raw(400, str(judging.heads[-1])) if len(judging.bodies) > 2 else "CORRECT"

    def retrieve(body):
        return Raw(200, {"result": [[] for _ in body["queries"]]})

    with serve(model) as server, serve(judge) as judging, serve(retrieve) as retriever:
        (tmp_path / "q.csv").write_text("question,answer\nWho?,Ada\nWhere?,Oslo\n")
        own_yaml(
            tmp_path,
            CODE,
            tools=[MCP],
            outcome="judge",
            judge={"url": f"{judging.url}?key=$JUDGE_URL_KEY", "model": "m", "concurrency": 1},
            env={"questions": "q.csv", "retriever": f"{retriever.url}?key=$RETRIEVER_KEY"},
            max_failed_share=0.6,
        )
        url = f"{server.url}?key=s3cret-in-query"
        arguments = json.dumps({"base_url": url, "api_key": "s3cret-in-arguments", "header": {"X-Key": "s3cret-head"}})
        more = ["--output_path", "out", "--log_samples", "--use_cache", "cache", "--show_config"]
        with lm_eval(tmp_path, arguments, *more, env=env) as process:
            output = process.communicate()[0]
    assert process.returncode == 0, output
    assert main(["report", str(tmp_path / "out"), "-o", str(tmp_path / "report.html")]) == 0
    assert "s3cret-judge_url_key" in judging.heads[0] and "s3cret-judge_api_key" in judging.heads[0]
    assert "s3cret-retriever_key" in retriever.heads[0] and "s3cret-in-query" in server.heads[0]
    assert not any(text in judging.heads[0] for text in ("s3cret-header", "s3cret-openai"))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "s3cret" not in output and [path.name for path in files if b"s3cret" in path.read_bytes()] == []
