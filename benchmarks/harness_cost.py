"""The CPU time that an evaluation takes against a server that answers at once, and Inspect's on the same tool task.

    python benchmarks/harness_cost.py [--inspect PATH/TO/inspect] [--repeats 3]

Inspect needs an environment of its own: `python -m venv env && env/bin/pip install inspect-ai openai`. Each figure is
the user and system time of a whole command that keeps its transcripts, at the median of the repeats. Start-up is taken
out by subtracting a small run from one that is large enough for its noise not to matter.
The server is another process, whose time does not count.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from aiohttp import web

FEW, MANY, MOST = 8, 512, 4096  # episodes
TOOL_CALLS, LONG, CONCURRENCY = 3, 1000, 32
TOOL = '''
def depth(well: int) -> str:
    """Gives the depth of a well.

    Args:
        well: Its number.
    """
    return str(3 * well)
'''
INSPECT_TASK = f"""
from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import exact
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool

@tool(name="depth")
def wrapped():
{TOOL.replace("def ", "async def ").replace(chr(10), chr(10) + "    ")}
    return depth

@task
def wells():
    questions = json_dataset("wells.jsonl", FieldSpec(input="question", target="answer"))
    return Task(dataset=questions, solver=[use_tools(wrapped()), generate()], scorer=exact())
"""
TASKS = {
    "wells": {
        "extends": "agentic_rag_mini",
        "format": "tool_calls",
        "memory": "full",
        "tools": ["tool.py:depth"],
        "env": {"questions": "wells.jsonl", "mode": "no_retrieval"},
    },
    "game": {"extends": "ragen_sokoban", "rollouts": 4},
    "long": {"extends": "ragen_sokoban", "rollouts": 1, "memory": "rewrite", "max_turns": LONG, "max_actions": None},
}


async def complete(request: web.Request) -> web.Response:
    """In a game it never wins. With tools it asks for three depths, one a turn, and adds them up."""
    body = await request.json()
    results = [int(message["content"]) for message in body["messages"] if message["role"] == "tool"]
    message: dict[str, object] = {"role": "assistant", "content": "<think>Wait.</think><answer>Wait</answer>"}
    if body.get("tools") and len(results) == TOOL_CALLS:
        message["content"] = str(sum(results))
    elif body.get("tools"):
        [first] = re.findall(r"from well (\d+)", json.dumps(body["messages"]))
        function = {"name": "depth", "arguments": json.dumps({"well": int(first) + len(results)})}
        call = {"id": f"call_{len(results)}", "type": "function", "function": function}
        message |= {"content": None, "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    tokens = 100 * len(body["messages"])
    usage = {"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9}
    head = {"id": "c", "object": "chat.completion", "created": 0, "model": "mock"}
    return web.json_response({**head, "choices": [choice], "usage": usage})


def start_server() -> str:
    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0), backlog=1024)
    app.add_routes([web.post("/v1/chat/completions", complete)])
    options = {"sock": listener, "print": None, "access_log": None}
    multiprocessing.get_context("fork").Process(target=web.run_app, args=(app,), kwargs=options, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def write_tasks(folder: Path, questions: int) -> None:
    rows = (
        {"question": f"How deep are the three wells from well {n} on, together?", "answer": str(9 * n + 9)}
        for n in range(questions)
    )
    (folder / "wells.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "tool.py").write_text(TOOL)
    (folder / "inspect_task.py").write_text(INSPECT_TASK)
    for name, keys in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **keys}))


def cpu_seconds(command: list[str], folder: Path, **variables: str) -> tuple[float, str]:
    """And all that the command printed."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", **variables}
    done = subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        sys.exit(done.stdout[-3000:])
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--inspect", help="Inspect's command")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    args, url = parser.parse_args(), start_server()
    folder = Path((scratch := tempfile.TemporaryDirectory()).name)

    def ours(task: str, instances: int) -> tuple[float, int]:
        write_tasks(folder, instances)
        model = f"base_url={url}/chat/completions,model=mock,num_concurrent={CONCURRENCY}"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-chat-completions", "--model_args", model]
        command += ["--tasks", f"{task}.yaml", "--limit", str(instances), "--log_samples", "--output_path", "out"]
        seconds, printed = cpu_seconds(command, folder)
        assert task != "wells" or "success 100.0%" in printed, printed
        return seconds, int(re.findall(r"([\d,]+) calls", printed)[-1].replace(",", ""))

    def theirs(task: str, instances: int) -> tuple[float, int]:
        write_tasks(folder, instances)
        command = [args.inspect, "eval", "inspect_task.py", "--model", "openai-api/local/mock", "--display", "plain"]
        command += ["--limit", str(instances), "--max-connections", str(CONCURRENCY)]
        seconds, printed = cpu_seconds(command, folder, LOCAL_BASE_URL=url, LOCAL_API_KEY="unused", PYTHONPATH="")
        assert re.search(r"mean\s+1\.000", printed), printed
        return seconds, instances * (TOOL_CALLS + 1)

    def measure(name: str, run: Callable[[str, int], tuple[float, int]], task: str, *sizes: int) -> tuple[float, float]:
        runs = [[run(task, size) for size in sizes] for _ in range(args.repeats)]
        seconds = [median(own[at][0] for own in runs) for at in range(len(sizes))]
        calls = [count for _, count in runs[0]]
        each = (seconds[-1] - seconds[0]) / (calls[-1] - calls[0])
        print(f"{name}: {1000 * each:.2f} ms a call; {seconds[1]:.1f} s for {calls[1]:,} calls in all", flush=True)
        return each, seconds[1]

    with scratch:
        if "game" in args.tasks:
            measure("Sokoban", ours, "game", 1, 256)
        if "long" in args.tasks:
            measure(f"{LONG:,} turns under rewrite", ours, "long", 1, 5)
        if "wells" in args.tasks:
            each, whole = measure("The tool task", ours, "wells", FEW, MANY, MOST)
        if "wells" in args.tasks and args.inspect:
            their_each, their_whole = measure("The tool task in Inspect", theirs, "wells", FEW, MANY)
            print(
                f"Episodes a CPU second: {their_each / each:.1f}x Inspect's, {their_whole / whole:.1f}x with start-up"
            )


if __name__ == "__main__":
    main()
