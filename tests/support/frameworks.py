"""Plays the examples of agent frameworks, and prints the transcripts. It runs in scripts/agent-frameworks's Python."""

import json

from ragen_tasks import load_task
from ragen_tasks.episode.chat.call_syntax import write_call
from support import ROOT
from support.own_code import QUESTION, Answering, played

FINDING = {"evidence": "The mill is in Tromvik.", "answer": "Tromvik"}


def research(prompt):
    """It searches, and gives a typed result only if it has seen the passage and been told the fields."""
    if prompt.messages[-1]["role"] != "tool":
        return f"<think>I must look.</think>{write_call('search', {'query': 'mill'})}"
    if "Tromvik" not in prompt.messages[-1]["content"]:
        return "The search failed."
    for tool in prompt.tools:
        if "evidence" in tool["function"]["parameters"]["properties"]:
            return write_call(tool["function"]["name"], FINDING)
    return json.dumps(FINDING) if "evidence" in json.dumps([prompt.messages, prompt.options]) else "Tromvik"


if __name__ == "__main__":
    for name in ("agents_sdk", "graph", "pydantic_agent"):
        task = load_task(ROOT / f"examples/agents/{name}.yaml")
        for takes_options in (False, False, True):
            policy = Answering(research)
            policy.takes_options = takes_options
            transcript = played(task, policy, QUESTION)
            print(json.dumps([transcript.model_dump(mode="json"), [prompt.key for prompt in policy.prompts]]))
