"""Recorded episodes to learn from: those of an evaluation, an entry, a training run, or a file of turns."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from ragen_tasks.data.instances import contents, questions_of
from ragen_tasks.data.text import read_jsonl
from ragen_tasks.envs.qa.spec import RagSpec
from ragen_tasks.episode import Instance, Split, StopReason, Task, Transcript, Turn
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.episode.transcript import AgentCall, Message, ToolSchema, WrittenCall
from ragen_tasks.errors import InputError
from ragen_tasks.report.runs import read_runs
from ragen_tasks.results.lm_eval_output import laid_out
from ragen_tasks.spec import TaskSpec


class Found(NamedTuple):
    """The episodes to learn from, and how many others were left out for each reason."""

    transcripts: list[Transcript]
    unsuccessful: int
    validation: int


class _Recorded(NamedTuple):
    transcript: Transcript
    instance: Instance | None = None  # evaluations and entries record it
    is_validation: bool = False  # of the training run that played it


def successful_episodes(path: Path, task: Task) -> Found:
    """The successful episodes at a path, but for those on the task's validation instances. No tool is called.

    They are those under the task's name, or else those of the only task there.
    """
    is_turns = path.suffix == ".jsonl" and path.is_file() and "completion" in next(read_jsonl(path), ("", {}))[1]
    recorded = _of_task(list(_of_turns(path) if is_turns else _of_runs(path)), task.spec, path)
    validation = _Validation(task.spec)
    others = [own.transcript for own in recorded if not validation.holds(own)]
    successful = [transcript for transcript in others if transcript.success]
    found = Found(successful, len(others) - len(successful), len(recorded) - len(others))
    if not successful:
        raise InputError(
            f"{path} has no episode to learn from: {found.validation} are on validation instances, and "
            f"{found.unsuccessful} are unsuccessful. Give a run that solved some training instances of "
            f"{task.spec.task}. docs/reference/warm-start.md shows how to evaluate a model on those."
        )
    return found


def _of_task(recorded: list[_Recorded], spec: TaskSpec, path: Path) -> list[_Recorded]:
    kinds = {own.transcript.task: own.transcript.kind for own in recorded}
    if spec.task in kinds:
        return [own for own in recorded if own.transcript.task == spec.task]
    if len(kinds) > 1 or not {*kinds.values()} <= {spec.kind, None}:
        raise InputError(f"{path} has no episodes of {spec.task}, only of {', '.join(sorted(kinds))}. Name one.")
    return recorded


def _of_runs(path: Path) -> Iterator[_Recorded]:
    for run in read_runs([path]):
        is_validation = run.stage is not None and run.stage.split == "validation"
        for played in run.tasks.values():
            for _, transcript in played.read():
                for number, turn in enumerate(transcript.turns):
                    if turn.agent_call:
                        transcript.amend(number, written_calls=_calls(turn.agent_call.answer))
                yield _Recorded(transcript, played.instances.get(transcript.instance), is_validation)


class _Validation:
    """A task's validation instances. An id alone does not tell them, since two files may number their rows alike."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec
        instances = self._instances("validation")
        self._contents = {text for instance in instances for text in contents(instance)}
        self._by_id = {instance["id"]: instance for instance in instances if not questions_of(instance)}
        self._questions = defaultdict(list)  # under their longest words, so that a prompt is searched for few of them
        for instance in instances:
            for words in filter(None, map(_words, questions_of(instance))):
                self._questions[max(words, key=len)].append(f" {' '.join(words)} ")

    def holds(self, own: _Recorded) -> bool:
        transcript, instance = own.transcript, own.instance
        if own.is_validation or self._asks(transcript) or (instance and self._contents & {*contents(instance)}):
            return True
        if not (namesake := self._by_id.get(transcript.instance)):
            return False
        if not instance:
            return transcript.instance not in self._training_ids
        keys = ["question"] if "question" in namesake else namesake.keys() & instance.keys()
        return all(instance.get(key) == namesake[key] for key in keys)

    def _asks(self, transcript: Transcript) -> bool:
        words = _words("\n".join([transcript.prompt, *(str(own.get("content")) for own in transcript.context(0))]))
        text = f" {' '.join(words)} "
        return any(question in text for word in set(words) for question in self._questions.get(word, ()))

    @cached_property
    def _training_ids(self) -> set[str]:
        try:
            return {instance["id"] for instance in self._instances("train")}
        except InputError:  # it has none
            return set()

    def _instances(self, split: Split) -> list[Instance]:
        spec = self._spec
        if isinstance(spec, RagSpec) and not spec.is_self_contained():
            if split == "validation" and not spec.brings_validation_set():
                return []
            # Reading questions would open their index, or call their server.
            spec = spec.model_copy(update={"env": spec.env.model_copy(update={"mode": "no_retrieval"})})
        return spec.open().instances(split)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", html.unescape(text).casefold())


class _Line(BaseModel):
    """A turn, as `verl-ext warmup --write-episodes` writes it. One with no `instance` is an episode by itself."""

    format_version: Literal[1] = 1
    task: str = "a file of turns"
    instance: str
    rollout: int = 0
    success: bool = True
    prompt: list[Message] = Field(min_length=1)
    completion: tuple[Message]
    tools: list[ToolSchema] = []


def _of_turns(path: Path) -> Iterator[_Recorded]:
    what = "a turn, whose `prompt` and `completion` are lists of messages"

    def lines() -> Iterator[tuple[str, _Line]]:
        for place, row in read_jsonl(path):
            with laid_out(place, what):
                yield place, _Line.model_validate({"instance": place, **row})

    for _, group in groupby(lines(), key=lambda own: (own[1].task, own[1].instance, own[1].rollout)):
        places, episode = zip(*group, strict=True)
        turns, first = [], episode[0]
        for place, line, following in zip(places, episode, [*episode[1:], None], strict=True):
            with laid_out(place, what):
                turns.append(_turn(line, following.prompt if following else []))
        transcript = Transcript(
            **first.model_dump(include={"task", "instance", "rollout", "success"}),
            prompt=str(first.prompt[-1]["content"]),
            turns=turns,
            stop_reason=StopReason.FINISHED,
        )
        yield _Recorded(transcript)


def _turn(line: _Line, next_prompt: Sequence[Message]) -> Turn:
    """Its context stays as it was written, like an agent's. What ends the next prompt is its observation."""
    [answer] = line.completion
    if answer["role"] != "assistant" or not all(own["role"] and "content" in own for own in line.prompt):
        raise ValueError("each message needs a role and a content, and the completion's role is assistant")
    calls, kept = _calls(answer), answer.get("content") or ""
    results = [own["content"] or "" for own in next_prompt[-max(1, len(calls)) :]]
    for call, result in zip(calls, results, strict=False):
        call.result = result
    return Turn(
        reply=kept + "\n".join(write_call(call.name, call.arguments) for call in calls),
        kept=kept,
        well_formed=True,
        written_calls=calls,
        observation="\n".join(results),
        agent_call=AgentCall(messages=line.prompt, tools=line.tools, answer=answer),
    )


def _calls(message: Message) -> list[WrittenCall]:
    return [WrittenCall.model_validate(call["function"]) for call in message.get("tool_calls") or ()]
