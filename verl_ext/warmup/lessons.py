"""A teacher's episodes: playing them, and writing them out for other trainers."""

import json
import random
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path

from tqdm import tqdm

from ragen_tasks.episode import Instance, Script, Task, Transcript, rollout
from ragen_tasks.episode.chat.call_syntax import CALL
from ragen_tasks.errors import InputError
from ragen_tasks.utils.threads import run_blocking


def play(task: Task, instances: Sequence[Instance], episodes: int, mistakes: float, seed: int) -> list[Transcript]:
    """That many episodes. Every instance comes once before any comes again.

    One that the teacher could not win from what its context showed is unfinished: it has no stop reason.
    """
    rng, transcripts = random.Random(seed), []
    rounds = ((instance, number) for number in count() for instance in rng.sample(instances, len(instances)))
    for instance, number in tqdm(islice(rounds, episodes), "teacher", episodes, delay=5, leave=False):
        episode = task.episode(instance, number)
        run_blocking(rollout(episode, Script(task.teacher(episode, instance, rng, mistakes))))
        if episode.transcript.failure:
            raise InputError(f"The teacher could not play {instance['id']!r}: {episode.transcript.failure}")
        transcripts.append(episode.transcript)
    return transcripts


def write(path: Path, transcripts: Sequence[Transcript]) -> None:
    """A line for each well-formed turn, since a context is not always the one before it and more."""
    if any(transcript.running_text for transcript in transcripts):
        raise InputError(
            "--write-episodes writes chat messages, and in this format a reply continues the last one. "
            "Other trainers would start a new turn for it. Leave the option out, or set `format: tags`."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for transcript in transcripts for row in _rows(transcript))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --write-episodes a new file.") from None


def _rows(transcript: Transcript) -> Iterator[dict[str, object]]:
    for number, turn in enumerate(transcript.turns):
        if not turn.well_formed:
            continue
        completion = {"role": "assistant", "content": turn.reply}
        if turn.written_calls:
            completion = turn.messages(number)[0] | {"content": turn.reply.partition(CALL)[0]}
        yield {
            "format_version": 1,
            **transcript.model_dump(include={"task", "instance", "rollout", "success"}),
            "turn": number,
            "prompt": transcript.context(number),
            "completion": [completion],
            **({"tools": tools} if (tools := transcript.schemas(number)) else {}),
        }
