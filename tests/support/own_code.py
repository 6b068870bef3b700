"""Tasks with code of a user's, and policies that answer from a function."""

import asyncio
import textwrap

import yaml

from ragen_tasks import load_task
from ragen_tasks.episode import Policy, Reply, Script, rollout
from ragen_tasks.utils.threads import run_blocking

CORRIDOR = {"id": "corridor", "seed": 0, "board": ["#######", "#@ $. #", "#######"]}
QUESTION = {
    "id": "q",
    "question": "Where is the mill?",
    "answers": ["Tromvik"],
    "passages": [["Mill", "The mill is in Tromvik."], ["Dam", "The dam is in Oslo."]],
    "row": {"level": "easy <search>"},
}


def own_yaml(folder, code="", extends="agentic_rag_mini", **keys):
    """The path of a YAML, with `code` beside it as own.py."""
    (folder / "own.py").write_text(textwrap.dedent(code))
    (folder / "own.yaml").write_text(yaml.safe_dump({"task": "own", "extends": extends, **keys}))
    return folder / "own.yaml"


def own_task(folder, code="", extends="agentic_rag_mini", **keys):
    return load_task(own_yaml(folder, code, extends, **keys))


def played(task, policy, instance=None):
    """The transcript under a policy, or under a list of replies."""
    instance = instance or (QUESTION if task.spec.kind == "agentic_rag" else CORRIDOR)
    return run_blocking(rollout(task.episode(instance), policy if isinstance(policy, Policy) else Script(policy)))


class Answering(Policy):
    """`answer` maps a prompt to a text or a `Reply`. A token is a word, and `delay` gives each prompt's seconds."""

    def __init__(self, answer, delay=lambda prompt: 0):
        self.answer, self.delay, self.prompts = answer, delay, []

    def encode(self, messages, tools=()):
        words = sum(len(message["content"].split()) for message in messages)
        return super().encode(messages, tools)._replace(ids=[0] * words)

    async def reply(self, prompt, episode):
        await asyncio.sleep(self.delay(prompt))
        self.prompts.append(prompt)
        reply = self.answer(prompt)
        return Reply(reply, reply_tokens=len(reply.split())) if isinstance(reply, str) else reply
