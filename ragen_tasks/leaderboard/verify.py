"""Checking an entry by replay. It needs no model, and runs nothing of the entry's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.entry import (
    ENTRY_FILE,
    FREE_GEN_KWARGS,
    Entry,
    StoredEpisode,
    TaskResult,
    read_entry,
    read_episodes,
)
from ragen_tasks.leaderboard.protocol import Protocol
from ragen_tasks.leaderboard.replay import replay_task
from ragen_tasks.results.marks import imposed_in_words
from ragen_tasks.results.played import Played
from ragen_tasks.results.spool import Spool
from ragen_tasks.results.stats import chance_of_at_least

ABOVE_THE_CEILING = "above the ceiling by more than luck allows"
LUCK = 0.001  # the most often that the best honest player is marked so

CANNOT_PROVE = (
    "Replay shows that these replies earn these scores. It cannot show that the named model wrote them, at the first "
    "try and with the stated sampling. For that, rerun the entry's command."
)


class Verified(NamedTuple):
    folder: Path
    entry: Entry
    tasks: dict[str, Played]


def verify(folder: Path, open_protocol: Callable[[str], Protocol] = Protocol, spool: Spool | None = None) -> Verified:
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
        episodes = read_episodes(folder, name)
        if entry.format_version > 1 or result.version > 1:
            episodes = _with_context_hashes(episodes)
        played = tasks[name] = replay_task(protocol, result.rollouts, episodes, spool)
        check_scores(result.scores, played.scores(), f"{source}: {name}")
        played.notes = _notes(current, entry, played)
    if entry.command != entry.own_command():
        raise InputError(f"{source}: `command` is not the one that the entry's model, sampling and tasks give.")
    return Verified(folder, entry, tasks)


def _with_context_hashes(episodes: Iterable[tuple[str, StoredEpisode]]) -> Iterator[tuple[str, StoredEpisode]]:
    for place, episode in episodes:
        if any(turn.context is None for turn in episode.turns):
            raise InputError(f"{place} lacks the hash of a context. Use the file as `ragen-tasks submit` wrote it.")
        yield place, episode


def check_scores(claimed: Mapping[str, float], replayed: Mapping[str, float], place: str) -> None:
    """A later release may compute more metrics than an entry holds."""
    if "success_rate" not in claimed:
        raise InputError(f"{place} has no success_rate.")
    for metric, score in claimed.items():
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
    for key, here in (("version", protocol.spec.version), ("max_tokens", protocol.spec.max_tokens)):
        _same_protocol(key, getattr(result, key), here, place)
    if result.temperature != 1:  # which some APIs impose on their reasoning models
        _same_protocol("temperature", result.temperature, protocol.spec.temperature, place)
    _same_protocol("digest", result.digest, protocol.digest, place)


def _same_protocol(key: str, recorded: object, here: object, place: str) -> None:
    if recorded != here:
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
    return [*notes, *imposed_in_words(result.imposed), *played.marks(result.temperature).values()]


def beats_the_ceiling(played: Played, rollouts: int) -> bool:
    """Whether luck cannot explain the successes. A task's randomness is the same in every run, and can be memorised."""
    ceilings = played.by_metric.get("success_ceiling", {})
    successes = round(rollouts * sum(played.rates[instance] for instance in ceilings))
    return chance_of_at_least(successes, list(ceilings.values()), rollouts) < LUCK
