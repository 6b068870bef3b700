"""The one loop that plays an episode."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ragen_tasks.episode.episode import OWN_CODE, Episode
from ragen_tasks.episode.policy import Policy
from ragen_tasks.episode.transcript import StopReason, Transcript
from ragen_tasks.user_code.blame import in_words
from ragen_tasks.utils.threads import run_blocking

logger = logging.getLogger(__name__)


async def rollout(episode: Episode, policy: Policy) -> Transcript:
    """Play an episode to its end, or until the policy has no more to say, and close it.

    An error of the task's code ends this episode alone, with the cause in `Transcript.failure`. It is the model's
    (`StopReason.CODE_ERROR`) or the infrastructure's (`StopReason.FAILED`). An `InputError` is passed on: the task's
    settings are wrong, or its code fails whatever the model writes. So is whatever the policy raises.

    Args:
        episode: From `Task.episode` or `Task.start`.
        policy: Whoever replies.
    """
    async with _opened(episode), _watched(episode):
        if episode.is_started and episode.agent:
            from ragen_tasks.episode.agent.run import AgentRun  # its server takes a while to import

            await AgentRun(episode, policy).play()
        elif episode.is_started:
            await _play_turns(episode, policy)
        await episode.settle()
    return episode.transcript


def preview(episode: Episode) -> Transcript:
    """Reset an episode and close it, for its prompt. That is empty if the environment fails."""
    return run_blocking(open_and_close(episode))


async def open_and_close(episode: Episode) -> Transcript:
    """`preview` as a coroutine. It starts no agent."""
    async with _opened(episode):
        return episode.transcript


@asynccontextmanager
async def _opened(episode: Episode) -> AsyncIterator[None]:
    """Reset the episode, and close it afterwards. A failure, in the reset too, ends it and is not passed on."""
    async with episode.parts.open_episodes:
        try:
            if not episode.is_started:
                with episode.blaming("the environment's reset"):
                    await episode.reset()
            yield
        finally:
            closing = asyncio.ensure_future(_close(episode))
            try:
                await asyncio.shield(closing)
            finally:  # also if the run was given up meanwhile
                await closing


@asynccontextmanager
async def _watched(episode: Episode) -> AsyncIterator[None]:
    episode.parts.bugs.begin(episode.faults)
    try:
        yield
        if episode.done and episode.transcript.failure is None:
            episode.faults.of_code.setdefault(OWN_CODE, None)
    finally:
        episode.faults.is_complete = True
    episode.parts.bugs.check()


async def _close(episode: Episode) -> None:
    try:
        await episode.release()
    except Exception as error:  # the episode's result stands
        logger.warning("%s: %s", episode.transcript.name, in_words("the environment's close", error))


async def _play_turns(episode: Episode, policy: Policy) -> None:
    while not episode.done:
        reply = await episode.ask(policy, episode.prompt_for(policy))
        if reply is None:
            return
        if reply.overflow:
            episode.end(StopReason.CONTEXT_OVERFLOW)
        else:
            await episode.take_turn(reply, policy)
