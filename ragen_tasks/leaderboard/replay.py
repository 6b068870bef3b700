"""Playing recorded replies through a task again, and the stored form of what comes out."""

from collections.abc import Iterable, Iterator

from ragen_tasks.episode import Reply, Script, StopReason, Transcript, rollout
from ragen_tasks.episode.transcript import unfolded
from ragen_tasks.errors import InputError
from ragen_tasks.leaderboard.entry import StoredEpisode, StoredTurn
from ragen_tasks.leaderboard.protocol import Protocol, short_hash
from ragen_tasks.results.played import Played
from ragen_tasks.results.spool import Spool
from ragen_tasks.utils.threads import run_blocking

_OF_THE_CALL = ("prompt_tokens", "reply_tokens", "cut", "entropy")


def stored(transcript: Transcript) -> StoredEpisode:
    """The replies, and a hash of all that the model was shown."""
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
    protocol: Protocol, rollouts: int, episodes: Iterable[tuple[str, StoredEpisode]], spool: Spool | None = None
) -> Played:
    """Replay episodes as they come, each with its place in a file. They must be all of the task's, and each once."""
    settings = protocol.spec.model_dump(include={"kind", "memory", "max_tokens"}) | {"rollouts": rollouts}
    played, seen = Played(protocol.name, settings, spool, failures_lose=True), set()

    async def replay_all() -> None:
        for place, episode in episodes:
            key, name = (episode.instance, episode.rollout), _named(place, protocol, episode)
            if episode.instance not in protocol.instances:
                raise InputError(f"{name} is foreign: the task has no such instance.")
            if not 0 <= episode.rollout < rollouts:
                raise InputError(f"{name} is foreign: the run has rollouts 0 to {rollouts - 1}.")
            if key in seen:
                raise InputError(f"{name} is repeated.")
            seen.add(key)
            played.add(await replay(protocol, episode, name))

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


async def replay(protocol: Protocol, record: StoredEpisode, name: str) -> Transcript:
    """The transcript that the replies give, if it is the recorded one."""

    def expect(what: str, recorded: object, replayed: object) -> None:
        if recorded != replayed:
            raise InputError(f"{name}: {what} is recorded as {recorded!r:.40}, but replay gives {replayed!r}.")

    episode = protocol.task.episode(protocol.instances[record.instance], record.rollout)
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
    return transcript


def _replies(record: StoredEpisode) -> Iterator[Reply]:
    for turn in record.turns:
        yield Reply(turn.reply, turn.prompt_tokens, turn.reply_tokens, turn.cut, turn.entropy)
    if record.stop_reason is StopReason.CONTEXT_OVERFLOW:
        yield Reply(overflow=True)
    elif record.stop_reason is StopReason.FAILED:
        yield Reply(failure="An entry does not record the cause.")


def _named(place: str, protocol: Protocol, episode: StoredEpisode) -> str:
    return f"{place}: {protocol.name} instance {episode.instance!r:.60}, rollout {episode.rollout}"
