"""The rules of version 1 of the question tasks, under which the entries of release 0.1.0 are replayed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ragen_tasks.envs.qa.environment import QuestionEnvironment
from ragen_tasks.envs.qa.task import RagTask
from ragen_tasks.episode import Format, Memory, Opening, Tool, Transcript, Turn
from ragen_tasks.episode.formats.parsing import Block, Parsed
from ragen_tasks.episode.formats.tags import TagsFormat
from ragen_tasks.episode.memory import BACKTRACK, PLAN, SUMMARY, StackMemory

if TYPE_CHECKING:
    from ragen_tasks.envs.qa.spec import RagSpec

#: Version 1 of any other task has the present rules.
_TASKS_OF_THE_FIRST_RELEASE = [
    f"agentic_rag_{name}"
    for name in ("2wiki", "bamboogle", "frames", "hotpotqa", "mini", "musique", "nq", "popqa", "triviaqa")
]

_DESCRIPTIONS = {
    BACKTRACK: "erases your latest search and what followed it.",
    SUMMARY: "replaces the steps since your latest plan or summary.",
}


def earlier_task(spec: "RagSpec", version: int) -> RagTask | None:
    """The task under the rules of that version, if those are not the present ones."""
    is_earlier = version == 1 and spec.task in _TASKS_OF_THE_FIRST_RELEASE
    return Version1Task(spec.model_copy(update={"version": 1, "prompt_version": 1})) if is_earlier else None


class _Environment(QuestionEnvironment):
    def finish(self, transcript: Transcript) -> None:
        """`rollout_entropy` and `response_length` saw the names of all actions, and nothing else."""
        super().finish(transcript)
        for number in range(len(transcript.turns)):
            transcript.amend(number, calls=[], memory_action=None)


class Version1Task(RagTask):
    """It differs in what a summary pops, in what counts as a thought, in escaping every tag, and in two metrics."""

    environment_class = _Environment

    def new_memory(self, opening: Opening) -> Memory:
        return _Stack(self.spec, opening) if self.spec.memory == "stack" else super().new_memory(opening)

    def new_format(self, tools: Sequence[Tool]) -> Format:
        return _Tags(tools, escape_every_tag=True)


class _Stack(StackMemory):
    def tools(self) -> list[Tool]:
        if self.settings.pop_rule == "one":
            return super().tools()
        return [replace(tool, description=_DESCRIPTIONS.get(tool.name, tool.description)) for tool in super().tools()]

    def _depth(self, stack: Sequence[Turn], turn: Turn) -> int:
        """A summary popped one turn if there was no plan or summary under it, and none if one was on top."""
        if turn.memory_action != SUMMARY:
            return super()._depth(stack, turn)
        anchors = (depth for depth, entry in enumerate(stack[::-1]) if entry.memory_action in (PLAN.name, SUMMARY))
        return next(anchors, min(len(stack), 1))


class _Tags(TagsFormat):
    def _action(self, parsed: Parsed) -> Block | None:
        return parsed.block or parsed.thought
