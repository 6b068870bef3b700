"""CPU time and memory of one long episode under an agent that sends its whole history with every request.

    python benchmarks/long_agents.py [--turns 250 500 1000] [--api chat/completions|responses]

Each turn is a native search call and its result, a passage of 500 characters. The policy is a script, and the agent
posts JSON with aiohttp, so that neither a backend nor a client library is measured. "Process" includes the agent's
side. "Episode" is the thread that serves it, over the last 50 calls. Memory is the growth of the peak resident size.
"""

import argparse
import json
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import aiohttp

from ragen_tasks import load_task
from ragen_tasks.episode import Script, rollout
from ragen_tasks.utils.threads import run_blocking

LAST = 50


async def agent(session):
    api = "responses" if "responses" in session.prompt else "chat/completions"
    history = [{"role": "user", "content": session.prompt}]
    if api == "responses":
        request = {"input": history, "tools": [{"type": "function", **session.tool_schemas[0]["function"]}]}
    else:
        request = {"messages": history, "tools": session.tool_schemas}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {session.api_key}"}) as client:
        while True:
            async with client.post(f"{session.base_url}/{api}", data=json.dumps(request)) as response:
                body = await response.json()
            said = body["output"][0] if api == "responses" else body["choices"][0]["message"]
            call = said.get("tool_calls", [said])[0]
            arguments = call.get("function", call).get("arguments")
            if arguments is None:
                return "Tromvik"
            found = await session.tools["search"](**json.loads(arguments))
            if api == "responses":
                history += [said, {"type": "function_call_output", "call_id": call["call_id"], "output": found}]
            else:
                history += [said, {"role": "tool", "tool_call_id": call["id"], "content": found}]


def measure(turns, api):
    passages = [
        [f"Mill {n}", f"mill{n} " + "stands by the river and grinds the corn of the town. " * 9] for n in range(50)
    ]
    instance = {"id": "q", "question": f"Where is the mill? ({api})", "answers": ["Tromvik"], "passages": passages}
    task = load_task("agentic_rag_mini", agent=f"{__file__}:agent", max_turns=turns, env={"top_k": 1})
    served = []

    def replies(count):
        for number in range(count - 1):
            served.append(time.thread_time())
            yield f'<tool_call>{{"name": "search", "arguments": {{"query": "mill{number % 50}"}}}}</tool_call>'
        yield "Tromvik"

    run_blocking(rollout(task.episode(instance), Script(replies(2))))  # imports
    peak, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    transcript = run_blocking(rollout(task.episode(instance), Script(replies(turns))))
    seconds, grown = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    assert transcript.success and len(transcript.turns) == turns, transcript.failure
    return seconds / turns * 1000, (served[-1] - served[-1 - LAST]) / LAST * 1000, grown / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[250, 500, 1000])
    parser.add_argument("--api", choices=["chat/completions", "responses"], default="chat/completions")
    args = parser.parse_args()
    print("| Turns | Process, mean ms a call | Episode, ms a call at the end | MiB |\n|---|---|---|---|")
    for turns in args.turns:
        with ProcessPoolExecutor(1) as fresh:
            print("| {} | {:.1f} | {:.1f} | {:.0f} |".format(turns, *fresh.submit(measure, turns, args.api).result()))
