"""Under every rule and format, the transcript rebuilds exactly what the policy was sent."""

import random

import pytest

from ragen_tasks import load_task
from ragen_tasks.episode import Policy, Reply, Transcript, rollout
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.memory import MEMORIES
from ragen_tasks.utils.threads import run_blocking
from support import ROOT

#: A user's rule that makes every kind of edit at random, and changes all that it can reach of what it is shown.
UNRULY = """
import random
from ragen_tasks.episode import Edit, Memory, Request

class Unruly(Memory):
    def __init__(self, settings, opening, seed: int):
        super().__init__(settings, opening)
        self.rng = random.Random(seed)

    def edit(self, stack, turn):
        for shown in [*stack, turn]:
            vars(shown)["observation"] = "changed"
            shown.dropped.clear()
            shown.replaced.clear()
            for call in shown.written_calls:
                call.result = call.arguments["changed"] = "changed"
        rng = self.rng
        return Edit(
            pops_result=bool(stack) and rng.random() < 0.2,
            drops=[-1] * (rng.random() < 0.1),
            replaces={rng.choice([0, -1]): rng.choice(["", "gone <|im_end|>"])} if rng.random() < 0.4 else {},
            pops=int(rng.random() < 0.2),
            asks=Request("diary", "Write your <diary>.") if rng.random() < 0.3 else None,
        )
"""
RULES = {name: {"memory": name} for name in MEMORIES} | {
    "window": {"memory": "window", "history": 2},
    "mask": {"memory": "mask", "history": 2},
    "compact": {"memory": "compact", "memory_args": {"reserve": 10**6}},
    "own": {"memory_args": {"seed": 1}},
}
QUESTIONS = {"env": {"validation_size": 4, "top_k": 1}}
TASKS = {
    "questions": ("agentic_rag_mini", {**QUESTIONS, "show_room": True}),
    "native calls": ("agentic_rag_mini", {**QUESTIONS, "format": "tool_calls"}),
    "running text": ("agentic_rag_mini", {**QUESTIONS, "format": "agentic_rag_r1"}),
    "game": (ROOT / "examples/tasks/guess_number.yaml", {}),
    "shop": ("ragen_webshop_mini", {"format": "tool_calls", "show_room": True}),
}


class RandomModel(Policy):
    """A token is a character. Like many chat templates, it erases earlier reasoning."""

    def __init__(self, seed):
        self.rng, self.sent = random.Random(seed), []

    def encode(self, messages, tools=()):
        return Prompt(messages, ids=list(map(ord, repr(messages))), tools=tools)

    def as_history(self, reply, needs_reasoning):
        return reply if needs_reasoning else reply.rpartition("</think>")[2]

    async def reply(self, prompt, episode):
        self.sent.append("".join(map(chr, prompt.ids)))
        tools = [name for name, tool in episode.format.tools.items() if not tool.is_final]
        action = episode.format.write(self.rng.choice(tools), self.rng.choice(["mentor", "seat", "7"]))
        replies = [action, f"<think>hm</think>{action}", "<think>", "<summary>so far" if episode.asked else action]
        return Reply(self.rng.choice(replies))


def nodes_of_trie(texts):
    children = {}
    for text in texts:
        node = 0
        for character in text:
            node = children.setdefault((node, character), len(children) + 1)
    return len(children)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", TASKS)
def test_the_transcript_holds_what_the_policy_was_sent(kind, rule, tmp_path):
    (name, keys), rules = TASKS[kind], tmp_path / "rules.py"
    rules.write_text(UNRULY)
    task = load_task(
        name, **{"memory": f"{rules}:Unruly", **RULES[rule], **keys}, max_turns=14, max_context_tokens=10**5
    )
    edits = 0
    for seed, instance in enumerate(task.instances("validation")[:4]):
        policy = RandomModel(seed)
        played = run_blocking(rollout(task.episode(instance), policy))
        stored, sent = Transcript.model_validate_json(played.model_dump_json()), policy.sent
        assert stored == played and not stored.failure
        assert [repr(stored.context(number)) for number in range(len(sent))] == sent
        assert not any("changed" in text or "<|im_end|>" in text for text in sent)
        assert stored.uncached_input_tokens == nodes_of_trie(sent)
        edits += sum(turn.is_edit for turn in stored.turns)
    assert bool(edits) == (rule != "full")
