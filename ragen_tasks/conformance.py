"""What every task must do, checked by playing it. `ragen-tasks check` and our own tests run the same list."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ragen_tasks.episode import Format, Instance, Script, StopReason, Task, Transcript, rollout
from ragen_tasks.episode.rollout import preview
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.threads import run_blocking

SAMPLE = 8  # instances played
TRAIN_SAMPLE = 64

_ODD_REPLIES = (
    "",
    "<answer></answer>",
    "<think><answer>unfinished</answer>",
    "<answer>no such action || \ud800 || {0} %s <|im_end|></answer>",
    f"<answer>{'long ' * 20_000}</answer>",
)


class Finding(NamedTuple):
    check: str
    fault: str | None


def check_task(spec: TaskSpec) -> Iterator[Finding]:
    """One finding for each check. A task that cannot be opened raises instead."""
    suite = _Suite(spec)
    checks: list[Callable[[], str | None]] = [
        suite.instances,
        suite.training,
        suite.rollouts,
        suite.determinism,
        suite.odd_replies,
        suite.transcripts,
    ]
    for check in checks:
        try:
            fault = check()
        except Exception as error:  # whatever a user's environment raises is a finding
            fault = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        yield Finding(str(check.__doc__), fault)


class _Suite:
    """Each check returns what is wrong, or None. Its docstring is shown to the user."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec, self._task = spec, spec.open()
        self._validation = self._task.instances("validation")
        self._sample = self._validation[:SAMPLE]

    def instances(self) -> str | None:
        """Instances are plain JSON, with distinct ids, and the same when the task is opened again"""
        if not self._validation or len({instance["id"] for instance in self._validation}) < len(self._validation):
            return "there are none, or two have the same id"
        if json.dumps(self._spec.open().instances("validation")) != json.dumps(self._validation):
            return "opening the task again gave other instances"
        return None

    def training(self) -> str | None:
        """Training instances, if there are any, start and are no validation instances"""
        fewer = {"train_size": TRAIN_SAMPLE} if "train_size" in type(self._spec).model_fields else {}
        task = self._spec.model_copy(update=fewer).open()
        try:
            training = task.instances("train")
        except InputError as error:
            return str(error) if fewer else None  # a task with no generator need not have any
        if shared := {instance["id"] for instance in training} & {instance["id"] for instance in self._validation}:
            return f"{min(shared)} is in both"
        _prompt(task, training[0], 0)
        return None

    def rollouts(self) -> str | None:
        """All rollouts of an instance start alike"""
        for instance in self._sample:
            if len({_prompt(self._task, instance, number) for number in (0, 0, 1, 2)}) > 1:
                return f"instance {instance['id']} has several. Let `reset` deal from its seed alone, with np_random"
        return None

    def determinism(self) -> str | None:
        """The same replies give the same episode"""
        for instance in self._sample:
            for number in (0, 1):
                if _play(self._task, instance, number) != _play(self._task, instance, number):
                    return (
                        f"instance {instance['id']} went two ways. Draw all randomness from the environment's np_random"
                    )
        return None

    def odd_replies(self) -> str | None:
        """Empty, malformed and very long replies only use up turns"""
        for reply in _ODD_REPLIES:
            if _play(self._task, self._sample[0], 0, [reply]).success:
                return f"replying {reply[:40]!r} at every turn counts as a success. Check the `success` rule"
        return None

    def transcripts(self) -> str | None:
        """Rewards are finite, and transcripts survive JSON"""
        for instance in self._sample:
            transcript = _play(self._task, instance, 0)
            if Transcript.model_validate_json(transcript.model_dump_json()) != transcript:
                return f"instance {instance['id']} changed when it was saved and read"
        return None


def _prompt(task: Task, instance: Instance, number: int) -> str:
    return _unless_failed(preview(task.episode(instance, number))).prompt


def _play(task: Task, instance: Instance, number: int, replies: Sequence[str] = ()) -> Transcript:
    """An episode of seeded random choices among `replies`, or else among the task's actions."""
    rng, episode = random.Random(f"{instance['id']} {number}"), task.episode(instance, number)

    def script() -> Iterator[str]:
        while True:
            yield rng.choice(replies) if replies else _random_reply(episode.format, rng)

    return _unless_failed(run_blocking(rollout(episode, Script(script()))))


def _random_reply(syntax: Format, rng: random.Random) -> str:
    tool = rng.choice([syntax.main_tool, *(tool for tool in syntax.tools.values() if tool.description)])
    return syntax.write(tool.name, *(rng.choices(tool.choices, k=tool.max_calls) if tool.choices else ["one"]))


def _unless_failed(transcript: Transcript) -> Transcript:
    if transcript.stop_reason is StopReason.FAILED:
        raise InputError(f"instance {transcript.instance}: {transcript.failure}")
    return transcript
