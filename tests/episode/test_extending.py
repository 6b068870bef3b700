"""A rule, a format and a kind of task, written with the public names alone."""

from importlib.metadata import EntryPoint

import pytest

from ragen_tasks import load_task, spec
from ragen_tasks.episode import StopReason
from ragen_tasks.errors import InputError
from support.evaluation import over_http
from support.own_code import own_task, played

KIND = """
from pathlib import Path

from ragen_tasks.episode import Environment, Opening, StepResult, StopReason, Task, Tool
from ragen_tasks.spec import TaskSpec, Trait, key

class Door(Environment):
    def __init__(self, word):
        self.word = word

    async def reset(self):
        return Opening([Tool("answer", "word", "says a word.")], question="Say the word.")

    async def step(self, calls, is_last_turn):
        is_open = [call.text for call in calls] == [self.word]
        return StepResult("Shut.", reward=float(is_open), success=is_open, stop_reason=StopReason.FINISHED)

class Doors(Task):
    def instances(self, split):
        return [{"id": word} for word in self.spec.words.read_text().split()]

    def new_environment(self, instance, rollout):
        return Door(instance["id"])

class DoorSpec(TaskSpec):
    words: Path = key("A file of them", Trait.PATH)
    knocks: int = key("Changes nothing", Trait.OPERATIONAL, default=1)
    colour: str = key("Of the door", default="red")

    def open(self):
        return Doors(self)
"""
DOORS = (
    "{task: doors, kind: door, words: words.txt, version: 1, rollouts: 1, temperature: 0, max_turns: 1, max_tokens: 9, "
)
DOORS += "max_context_tokens: 999, class: !function ragen_tasks.harness.MultiTurnTask }"


def test_a_kind_of_task_declares_each_key_once(tmp_path, monkeypatch):
    for name, text in {"doors_kind.py": KIND, "doors.yaml": DOORS, "words.txt": "open sesame"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(spec.spec_classes(), "door", EntryPoint("door", "doors_kind:DoorSpec", "ragen_tasks.kinds"))
    options = {"task": "doors", "include_path": str(tmp_path), "ragen": {"knocks": 2, "colour": "blue"}}
    scores, _, _ = over_http(lambda body: "<answer>sesame</answer>", **options)
    assert (scores["success_rate"], list(scores["record"]["departures"])) == (0.5, ["colour"])


def test_a_format_says_what_was_wrong_with_a_reply(tmp_path):
    code = """
        from ragen_tasks.episode import Format, Reading

        class Shouting(Format):
            explain = request = reminder = write = lambda self, *texts: ""

            def read(self, reply):
                if reply.isupper():
                    return Reading(reply, [self.main_tool.call(reply)])
                return Reading(reply, feedback="Shout.")
    """
    transcript = played(own_task(tmp_path, code, format="own.py:Shouting"), ["mill", "MILL"])
    assert transcript.turns[0].observation == "Shout." and "Tromvik" in transcript.turns[1].observation


RULES = """
    from ragen_tasks.episode import Edit, Memory

    class LatestResult(Memory):
        def edit(self, stack, turn):
            return Edit(pops_result=bool(stack), drops=range(len(stack) - 1))

    class Rewrites(Memory):
        def drops(self, stack):
            stack[0].observation = ""

    class TooDeep(Memory):
        def edit(self, stack, turn):
            return Edit(replaces={1: "gone"})

    class Pops(Memory):
        def pops(self, stack, turn):
            return 1
"""
SEARCHES = ["<search>dam</search>", "<search>mill</search>", "<search>Oslo</search>"]


def test_a_rules_edit_is_recorded(tmp_path):
    transcript = played(own_task(tmp_path, RULES, memory="own.py:LatestResult"), SEARCHES)
    assert [message["content"] for message in transcript.context()[1:4]] == [SEARCHES[1], "(removed)", SEARCHES[2]]
    assert "Tromvik" in transcript.context(2)[-1]["content"]


def test_a_rule_cannot_change_a_turn_unrecorded(tmp_path):
    transcript = played(own_task(tmp_path, RULES, memory="own.py:Rewrites"), SEARCHES)
    assert transcript.stop_reason is StopReason.CODE_ERROR and "frozen" in transcript.failure


def test_an_edit_that_cannot_be_made_names_the_rule(tmp_path):
    transcript = played(own_task(tmp_path, RULES, memory="own.py:TooDeep"), SEARCHES)
    assert "the memory rule gave" in transcript.failure and "the context has 1 turns" in transcript.failure


def test_a_hook_that_nothing_calls_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Pops\.pops. Return an `Edit`"):
        own_task(tmp_path, RULES, memory="own.py:Pops")


def test_a_key_is_inherited_only_with_the_part_that_it_belongs_to(tmp_path):
    assert load_task("agentic_rag_mini_paper", memory="stack").spec.pop_rule == "paper"
    assert load_task("agentic_rag_mini_paper", env={"mode": "plain_rag"}).spec.pop_rule == "stretch"
    task = own_task(tmp_path, "def agent(session): ...", "memory_qa_full", agent="own.py:agent")
    assert load_task("memory_qa_full").spec.show_room and not task.spec.show_room


def test_a_reference_may_name_a_method(tmp_path):
    code = "class Rewards:\n    half = staticmethod(lambda transcript, instance: 0.5)"
    assert played(own_task(tmp_path, code, outcome="own.py:Rewards.half"), ["<answer>x</answer>"]).score == 0.5
