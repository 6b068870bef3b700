"""Checking an entry by playing its replies again. That needs no model, and runs nothing of the entry's."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ragen_tasks.episode import Reply, Script, StopReason, Transcript, rollout
from ragen_tasks.episode.transcript import unfolded
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.entry import (
    ENTRY_FILE,
    FREE_GEN_KWARGS,
    Entry,
    StoredEpisode,
    StoredTurn,
    TaskResult,
    read_entry,
    read_episodes,
)
from ragen_tasks.leaderboard.protocol import OpenProtocol, Protocol
from ragen_tasks.migrations.runs import has_context_hashes
from ragen_tasks.results.marks import aids_in_words, imposed_in_words
from ragen_tasks.results.played import Played
from ragen_tasks.results.spool import Spool
from ragen_tasks.utils.seeds import short_hash
from ragen_tasks.utils.threads import run_blocking

ABOVE_THE_CEILING = "above the ceiling by more than luck allows"
LUCK = 0.001  # the most often that the best honest player is marked so

_OF_THE_CALL = ("prompt_tokens", "reply_tokens", "cut", "entropy")

CANNOT_PROVE = (
    "Replay shows that these replies earn these scores. It cannot show that the named model wrote them, at the first "
    "try and with the stated sampling. For that, rerun the entry's command."
)


class Verified(NamedTuple):
    folder: Path
    entry: Entry
    tasks: dict[str, Played]


def verify(folder: Path, open_protocol: OpenProtocol = Protocol, spool: Spool | None = None) -> Verified:
    """Replay every episode and recompute every score, or raise the first fault.

    A caller with many entries passes a cached `open_protocol`, so that each task's bounds are found once. The
    transcripts are kept only if there is a `spool`.
    """
    entry, source, tasks = read_entry(folder), folder / ENTRY_FILE, {}
    if shaping := sorted(entry.sampling.gen_kwargs.keys() - FREE_GEN_KWARGS):
        raise InputError(f"{source} claims another protocol: it samples with {shaping!r:.100}.")
    for name, result in entry.tasks.items():
        try:
            current = open_protocol(name)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        protocol = current.at_version(result.version) if 1 <= result.version < current.spec.version else current
        check_protocol(protocol, result, f"{source}: {name}")
        episodes = read_episodes(folder, name, has_context_hashes(entry.format_version, result.version))
        played = tasks[name] = replay_task(protocol, result.rollouts, episodes, spool, result.example_tokens)
        check_scores(result.scores, played.scores(), f"{source}: {name}")
        played.notes = _notes(current, entry, played)
    if entry.command != entry.own_command():
        raise InputError(f"{source}: `command` is not the one that the entry's model, sampling and tasks give.")
    return Verified(folder, entry, tasks)


def check_scores(claimed: Mapping[str, float], replayed: Mapping[str, float], place: str) -> None:
    """Replay may compute more metrics than an entry holds."""
    if "success_rate" not in claimed:
        raise InputError(f"{place} has no success_rate.")
    for metric, score in claimed.items():
        if metric.startswith("success_ceiling") and metric not in replayed:  # it depends on the model's tokenizer
            continue
        if metric not in replayed or not math.isclose(score, replayed[metric], rel_tol=1e-9, abs_tol=1e-9):
            raise InputError(
                f"{place}: the score {metric!r:.60} is recorded as {score}, "
                f"but replay gives {replayed.get(metric, 'no such score')}."
            )


def check_catalogue(protocol: Protocol, catalogue: object, place: str) -> None:
    if catalogue != protocol.catalogue:
        raise InputError(
            f"{place} was played in the catalogue {catalogue!r:.200}, but the one here is {protocol.catalogue}. "
            "Set RAGEN_WEBSHOP_DIR to the folder of the run's catalogue."
        )


def check_protocol(protocol: Protocol, result: TaskResult, place: str) -> None:
    check_catalogue(protocol, result.catalogue, place)
    expected = protocol.spec.model_dump(include={"version", "max_tokens", "temperature"}) | {"digest": protocol.digest}
    if result.temperature == 1:  # which some APIs impose on their reasoning models
        del expected["temperature"]
    for key, here in expected.items():
        if (recorded := getattr(result, key)) != here:
            raise InputError(
                f"{place} claims another protocol: its {key} is {recorded!r:.40}, and the task's is {here!r}. "
                "Verify it with the release that made it, or run the task again."
            )


def _notes(protocol: Protocol, entry: Entry, played: Played) -> list[str]:
    """What a reader should know beside the score."""
    result = entry.tasks[protocol.name]
    notes = [ABOVE_THE_CEILING] if beats_the_ceiling(played, result.rollouts) else []
    if result.version != protocol.spec.version:
        notes.append(f"played under version {result.version}")
    if result.temperature != protocol.spec.temperature:
        notes.append(f"temperature {result.temperature:g}, not {protocol.spec.temperature:g}")
    if share := played.mean("failure_rate"):
        notes.append(f"infrastructure errors count as losses: {share * len(played.episodes):.0f}")
    notes += aids_in_words(result.example_tokens, result.aids.prefill)
    return [*notes, *imposed_in_words(result.imposed), *played.marks(result.temperature).values()]


def beats_the_ceiling(played: Played, rollouts: int) -> bool:
    """Whether luck cannot explain the successes. A task's randomness is the same in every run, and can be memorised."""
    ceilings = played.by_metric.get("success_ceiling", {})
    successes = round(rollouts * sum(played.rates[instance] for instance in ceilings))
    if successes <= rollouts * sum(ceilings.values()):
        return False
    from scipy.stats import poisson_binom  # type: ignore[import-untyped]  # it takes a second to import

    return bool(poisson_binom.sf(successes - 1, np.clip(list(ceilings.values()), 0, 1).repeat(rollouts)) < LUCK)


def stored(transcript: Transcript) -> StoredEpisode:
    """The replies, and a hash of all that the model was shown but for the examples."""
    transcript = transcript.model_copy(update={"examples": []})
    assert transcript.stop_reason is not None
    turns = [
        StoredTurn(
            observation=short_hash(turn.observation, 8),
            context=_context_hash(transcript, number),
            **{key: getattr(turn, key) for key in ("reply", "reward", "penalty", *_OF_THE_CALL)},
        )
        for number, turn in enumerate(transcript.turns, start=1)
    ]
    episode = StoredEpisode(
        instance=transcript.instance,
        rollout=transcript.rollout,
        prompt=short_hash(transcript.prompt, 8),
        turns=turns,
        stop_reason=transcript.stop_reason,
        success=transcript.success,
        uncached_input_tokens=transcript.uncached_input_tokens,
        checksum="",
    )
    return episode.model_copy(update={"checksum": checksum(episode)})


def _context_hash(transcript: Transcript, after: int) -> str:
    """It leaves the earlier replies' text out, since the model's chat template decides what stays of that."""
    shown = [message for message in unfolded(transcript.context(after)) if message["role"] != "assistant"]
    return short_hash([transcript.in_view(after), shown], 8)


def checksum(episode: StoredEpisode) -> str:
    return short_hash(episode.model_dump(mode="json", exclude={"checksum"}, exclude_defaults=True), 12)


def replay_task(
    protocol: Protocol,
    rollouts: int,
    episodes: Iterable[tuple[str, StoredEpisode]],
    spool: Spool | None = None,
    example_tokens: int = 0,
) -> Played:
    """Replay episodes as they come, each with its place in a file. They must be all of the task's, and each once."""
    settings = protocol.spec.model_dump(include={"kind", "memory", "max_tokens"}) | {"rollouts": rollouts}
    played, seen = Played(protocol.name, settings, spool, failures_lose=True), set()

    async def replay_all() -> None:
        for place, episode in episodes:
            key = episode.instance, episode.rollout
            name = f"{place}: {protocol.name} instance {episode.instance!r:.60}, rollout {episode.rollout}"
            if episode.instance not in protocol.instances:
                raise InputError(f"{name} is foreign: the task has no such instance.")
            if not 0 <= episode.rollout < rollouts:
                raise InputError(f"{name} is foreign: the run has rollouts 0 to {rollouts - 1}.")
            if key in seen:
                raise InputError(f"{name} is repeated.")
            seen.add(key)
            played.add(await replay(protocol, episode, name, example_tokens))

    run_blocking(replay_all())
    expected = [(instance, number) for instance in protocol.instances for number in range(rollouts)]
    if missing := [key for key in expected if key not in seen]:
        instance, number = missing[0]
        raise InputError(
            f"{protocol.name} instance {instance!r}, rollout {number} is missing. "
            f"{len(seen):,} of the {len(expected):,} episodes are there, and an entry needs them all."
        )
    played.instances, played.bounds = protocol.instances, protocol.bounds
    played.finish(protocol.instances)
    return played


async def replay(protocol: Protocol, record: StoredEpisode, name: str, example_tokens: int = 0) -> Transcript:
    """The transcript that the replies give, if it is the recorded one."""

    def expect(what: str, recorded: object, replayed: object) -> None:
        if recorded != replayed:
            raise InputError(f"{name}: {what} is recorded as {recorded!r:.40}, but replay gives {replayed!r}.")

    episode = protocol.task.episode(protocol.instances[record.instance], record.rollout)
    episode.transcript.example_tokens = example_tokens
    transcript = await rollout(episode, Script(_replies(record)))
    expect("the prompt's hash", record.prompt, short_hash(transcript.prompt, 8))
    for number, recorded in enumerate(record.turns, start=1):
        if number > len(transcript.turns):
            raise InputError(f"{name}: turn {number} comes after the episode's end.")
        turn, seen = transcript.turns[number - 1], f"turn {number}: the hash of what followed the reply"
        expect(seen, recorded.observation, short_hash(turn.observation, 8))
        expect(f"turn {number}: the reward", recorded.reward, turn.reward)
        expect(f"turn {number}: the penalty", recorded.penalty, turn.penalty)
        if recorded.context is not None:
            expect(f"turn {number}: the hash of the next context", recorded.context, _context_hash(transcript, number))
    ending = transcript.stop_reason.value if transcript.stop_reason else "an open episode"
    expect("the ending", record.stop_reason.value, ending)
    expect("success", record.success, transcript.success)
    if record.checksum != checksum(record):
        raise InputError(f"{name}: a reply or another field was changed, since the checksum no longer fits.")
    transcript.uncached_input_tokens = record.uncached_input_tokens
    return transcript


def _replies(record: StoredEpisode) -> Iterator[Reply]:
    for turn in record.turns:
        yield Reply(turn.reply, turn.prompt_tokens, turn.reply_tokens, turn.cut, turn.entropy)
    if record.stop_reason is StopReason.CONTEXT_OVERFLOW:
        yield Reply(overflow=True)
    elif record.stop_reason is StopReason.FAILED:
        yield Reply(failure="An entry does not record the cause.")
