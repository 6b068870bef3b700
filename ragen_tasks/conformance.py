"""What every task must do, checked by playing it. `ragen-tasks check` and our own tests run the same list."""

import json
import logging
import random
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any, NamedTuple

from ragen_tasks.episode import Episode, Instance, Reply, Script, Task, Tool, Transcript, rollout
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.rollout import preview
from ragen_tasks.errors import InputError
from ragen_tasks.settings.spec import counted
from ragen_tasks.spec import TaskSpec
from ragen_tasks.user_code.processes import ending_cleanly
from ragen_tasks.user_code.randomness import global_state
from ragen_tasks.utils.threads import gather, run_blocking

SAMPLE = 8  # instances played
TRAIN_SAMPLE = 64
VARIETY_SAMPLE = 32  # instances whose prompts are compared

_ODD_REPLIES = (
    "",
    "<answer></answer>",
    "<think><answer>unfinished</answer>",
    "<answer>no such action || \ud800 || {0} %s <|im_end|></answer>",
    f"<answer>{'long ' * 20_000}</answer>",
)

_CONTROL_CODE = re.compile(r"\x1b\[[\d;]*\w|[\x00-\x08\x0e-\x1f]")
_NUMBER = r"-?\d+\.?\d*(?:e[-+]\d+)?"
_RAW_VALUE = re.compile(
    r"\b(?:array|tensor)\(\[.*|\bnp\.\w+\(.*|<[\w.]+ object at 0x\w+>"
    rf"|\[\[ *{_NUMBER}(?: +{_NUMBER})+ *\]|\[ *-?\d+\.\d*(?:e[-+]\d+)?(?:\s+{_NUMBER})+ *\]"
)
#: How NumPy prints whole numbers. Where moves are free text, it may as well be one of those.
_RAW_INTEGERS = re.compile(r"\[ *-?\d+(?:\s+-?\d+)+\]")
#: How games' rules show a move.
_SHOWN_MOVE = re.compile(r"\\boxed\{[^{}]+\}|\[[^\[\]\n]+\]")

logger = logging.getLogger(__name__)


class CheckResult(NamedTuple):
    """A check's description, and what is wrong. None if nothing is."""

    check: str
    fault: str | None


def check_task(spec: TaskSpec) -> Iterator[CheckResult]:
    """One result for each check. A task that cannot be opened raises instead."""
    suite = _Suite(spec)
    checks = [getattr(suite, name) for name in vars(_Suite) if name[0] != "_" and (spec.agent or name != "agent")]
    for check in checks:
        try:
            with ending_cleanly():
                fault = check()
        except Exception as error:  # whatever a user's environment raises fails the check
            fault = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        yield CheckResult(str(check.__doc__), fault)


class _Suite:
    """Each public method is a check, which returns what is wrong, or None. Its docstring is shown to the user."""

    def __init__(self, spec: TaskSpec) -> None:
        self._declared = spec
        self._spec = spec.model_copy(update={"agent": None})  # the checks give the replies in its place
        self._task = self._spec.open()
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
        held_out = set(map(_content, self._validation))
        if shared := [instance["id"] for instance in training if _content(instance) in held_out]:
            return f"training instance {shared[0]} is in both"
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

    def own_randomness(self) -> str | None:
        """Episodes leave the global random generators alone"""
        before = global_state()
        for instance in self._sample:
            _play(self._task, instance, 0)
        if self._task.uses_global_randomness or global_state() != before:
            return "the environment uses `random` or `np.random`, which all threads share. Use its own np_random"
        return None

    def independence(self) -> str | None:
        """An episode is the same beside another as alone"""
        if self._task.open_episodes == 1:
            return None
        for instance, other in pairwise(self._sample):
            if _play_around(self._task, instance, other) != _play(self._task, instance, 0):
                return (
                    f"instance {instance['id']} went another way. Keep the environment's state on `self`, not in its "
                    "class or module, and draw from its np_random"
                )
        return None

    def together(self) -> str | None:
        """Episodes that run at once, as in a real run, go as they do alone, and their tools work"""
        task = self._spec.open()
        episodes = [task.episode(instance) for instance in self._sample]
        plays = (rollout(episode, Script(_random_replies(episode, has_tools_first=True))) for episode in episodes)
        together = list(map(_unless_failed, run_blocking(gather(plays))))
        task.check_for_bugs()
        for instance, transcript in zip(self._sample, together, strict=True):
            alone = task.episode(instance)
            if run_blocking(rollout(alone, Script(_random_replies(alone, has_tools_first=True)))) != transcript:
                return (
                    f"instance {instance['id']} went another way. If its code shares state, put `THREAD_SAFE = False` "
                    "into the file, or set `max_open_envs: 1`"
                )
        return None

    def variety(self) -> str | None:
        """Instances differ from one another"""
        sample = random.Random(0).sample(self._validation, min(VARIETY_SAMPLE, len(self._validation)))
        prompts = {_prompt(self._task, instance, 0) for instance in sample}
        if len(prompts) == 1 and len(sample) > 1 and self._play_alike(sample[:SAMPLE]):
            return (
                f"all {len(sample)} that were tried have one prompt, and the same replies got the same answers. "
                f"Intervals would count one problem {len(self._validation)} times. Let `reset` deal from its seed, or "
                "keep one instance and raise `rollouts`. If they differ in something hidden, show a valid move in "
                "the prompt, for this check to play"
            )
        if len(prompts) <= len(sample) // 4:
            logger.warning(
                "%s: %d instances have only %s between them. Unless they differ in something hidden, its intervals "
                "are too narrow.",
                *(self._spec.task, len(sample), counted(len(prompts), "prompt")),
            )
        return None

    def _play_alike(self, instances: Sequence[Instance]) -> bool:
        """Whether some replies reach the game, and none tell the instances apart."""
        reached = False
        for seed in range(SAMPLE):
            plays = [_play(self._task, instance, 0, seed=str(seed)).turns for instance in instances]
            if any(turns != plays[0] for turns in plays):
                return False
            reached |= any(turn.actions for turn in plays[0])
        return reached

    def plain_text(self) -> str | None:
        """Prompts and observations hold no terminal codes, and states no raw arrays"""
        fix = "Put the observation into words with `observation: file.py:function`"
        for instance in self._sample:
            transcript = _play(self._task, instance, 0)
            for text in (transcript.prompt, *(turn.observation for turn in transcript.turns)):
                if found := _CONTROL_CODE.search(text):
                    return f"instance {instance['id']} shows {found[0]!r}, and a model sees no colours. {fix}"
            for state, has_listed_moves in _states(self._task, instance):
                if found := _RAW_VALUE.search(state) or (_RAW_INTEGERS.search(state) if has_listed_moves else None):
                    return f"instance {instance['id']} shows {found[0][:60]!r}. {fix}"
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

    def agent(self) -> str | None:
        """The agent asks the model, and ends episodes that run at once when the replies make no sense"""
        task = self._declared.open()
        plays = (rollout(task.episode(instance), Script(repeat("No idea."))) for instance in self._sample)
        transcripts = list(map(_unless_failed, run_blocking(gather(plays))))
        if not any(turn.reply for transcript in transcripts for turn in transcript.turns):
            return "it sent no request. Give its client `session.base_url` and `session.api_key`"
        return None


def _content(instance: Instance) -> str:
    """All but its id, which may only be its row number in its own file."""
    return json.dumps({**instance, "id": None}, sort_keys=True)


def _prompt(task: Task, instance: Instance, number: int) -> str:
    return _unless_failed(preview(task.episode(instance, number))).prompt


def _play(task: Task, instance: Instance, number: int, replies: Sequence[str] = (), seed: str = "") -> Transcript:
    """An episode of seeded random choices among `replies`, or else among the task's actions."""
    episode = task.episode(instance, number)
    return _unless_failed(run_blocking(rollout(episode, Script(_random_replies(episode, replies, seed)))))


def _play_around(task: Task, instance: Instance, other: Instance) -> Transcript:
    """What `_play` gives for the first rollout, but another episode is played between its reset and its first move."""
    episode, between = task.episode(instance), task.episode(other)

    class Interrupted(Script):
        async def reply(self, prompt: Prompt, episode: Episode) -> Reply | None:
            if not episode.transcript.turns:
                await rollout(between, Script(_random_replies(between)))
            return await super().reply(prompt, episode)

    return _unless_failed(run_blocking(rollout(episode, Interrupted(_random_replies(episode)))))


def _states(task: Task, instance: Instance) -> list[tuple[str, bool]]:
    """Each state of one episode, and whether its moves are listed."""
    episode, states = task.episode(instance), []

    def replies() -> Iterator[str]:
        for reply in _random_replies(episode):
            if state := episode.environment.state(len(episode.transcript.turns), is_over=False):
                states.append((state.text, bool(episode.format.main_tool.choices)))
            yield reply

    run_blocking(rollout(episode, Script(replies())))
    return states


def _random_replies(
    episode: Episode, replies: Sequence[str] = (), seed: str = "", has_tools_first: bool = False
) -> Iterator[str]:
    rng = random.Random(seed or f"{episode.transcript.instance} {episode.transcript.rollout}")
    syntax, prompt = episode.format, episode.transcript.prompt
    for tool in syntax.tools.values() if has_tools_first else ():
        if tool.schema is not None:
            yield syntax.write(tool.name, json.dumps(_likely_value(tool.schema, prompt, rng)))
    while True:
        tool = rng.choice([syntax.main_tool, *(tool for tool in syntax.tools.values() if tool.description)])
        if replies:
            yield rng.choice(replies)
        elif tool.choices:
            yield syntax.write(tool.name, *rng.choices(tool.choices, k=tool.max_calls))
        else:
            yield syntax.write(tool.name, _likely_text(prompt, tool, rng))


def _likely_text(prompt: str, tool: Tool, rng: random.Random) -> str:
    """Free text that a game may accept: a move that its prompt shows, a word of the prompt, or a number."""
    if tool.is_final:  # any text will do, and a judge is asked for each new one
        return "one"
    number, word = str(rng.randint(1, 100)), rng.choice(re.findall(r"\w+", prompt) or ["one"])
    return rng.choice(_SHOWN_MOVE.findall(prompt) * 4 + [tool.example or word, word, number])


def _likely_value(schema: Any, prompt: str, rng: random.Random) -> Any:
    """A value of a JSON schema's type. Its texts are numbers and words of the prompt."""
    number, fields = rng.randint(1, 100), schema.get("properties", {})
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if schema.get("type") == "object":
        return {name: _likely_value(fields.get(name, {}), prompt, rng) for name in schema.get("required", ())}
    values = {"integer": number, "number": number, "boolean": True, "array": []}
    return values.get(str(schema.get("type")), rng.choice([str(number), rng.choice(re.findall(r"\w+|$", prompt))]))


def _unless_failed(transcript: Transcript) -> Transcript:
    if transcript.failure:
        raise InputError(f"instance {transcript.instance}: {transcript.failure}")
    return transcript
