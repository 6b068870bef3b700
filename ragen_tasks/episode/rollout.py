"""The one loop that plays an episode. Time limits, failures, the context limit and token counts are handled here."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from ragen_tasks.episode.episode import Episode, RewardNotFinite
from ragen_tasks.episode.policy import Policy, Reply, Script
from ragen_tasks.episode.transcript import StopReason, Transcript
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.utils.threads import run_blocking

logger = logging.getLogger(__name__)


class _EnvironmentFailed(Exception):
    """The environment raised, hung or gave no number."""


async def rollout(episode: Episode, policy: Policy) -> Transcript:
    """Play an episode to its end, or until the policy has no more to say, and close it.

    An environment that raises, takes longer than `step_timeout` or rewards with NaN ends its own episode as
    `StopReason.FAILED`, with the cause in `Transcript.failure`. An `InputError` is a mistake in the task's settings
    that every episode would meet, so it is passed on, and so is whatever the policy raises.

    Args:
        episode: From `Task.episode` or `Task.start`.
        policy: Whoever replies.
    """
    async with episode.slots.open_episodes:
        try:
            if not episode.is_started:
                await _guarded(episode, "reset", episode.reset)
            while not episode.done and (reply := await _next_reply(episode, policy)):
                await _play_turn(episode, reply, policy)
        except _EnvironmentFailed as failure:
            episode.end(StopReason.FAILED, str(failure))
        finally:
            try:
                await _guarded(episode, "close", episode.release)
            except _EnvironmentFailed as failure:  # the episode's result stands
                logger.warning("%s: %s", episode.transcript.name, failure)
    return episode.transcript


def preview(episode: Episode) -> Transcript:
    """Reset an episode and close it, for its prompt. That is empty if the environment fails."""
    return run_blocking(rollout(episode, Script([])))


async def _next_reply(episode: Episode, policy: Policy) -> Reply | None:
    prompt = policy.encode(episode.messages())
    if prompt.ids is None:
        return await policy.reply(prompt, episode)
    if _overflows(len(prompt.ids), episode, policy):
        return Reply(overflow=True)
    reply = await policy.reply(prompt, episode)
    return reply and reply._replace(prompt_tokens=len(prompt.ids))


async def _play_turn(episode: Episode, reply: Reply, policy: Policy) -> None:
    if reply.failure:
        episode.end(StopReason.FAILED, reply.failure)
        return
    if reply.overflow or _overflows(reply.prompt_tokens, episode, policy):  # a chat API tells the length only now
        episode.end(StopReason.CONTEXT_OVERFLOW)
        return
    turn, calls = episode.read(reply.text)
    turn.prompt_tokens, turn.reply_tokens = reply.prompt_tokens, reply.reply_tokens
    turn.cut, turn.entropy = reply.cut, reply.entropy
    await _guarded(episode, "step", partial(episode.act, turn, calls))


def _overflows(prompt_tokens: int | None, episode: Episode, policy: Policy) -> bool:
    """Whether a prompt is known to leave no room for a complete reply."""
    settings = episode.settings
    limit = min(settings.max_context_tokens, policy.context_limit or settings.max_context_tokens)
    return prompt_tokens is not None and prompt_tokens + settings.max_tokens > limit


async def _guarded(episode: Episode, name: str, call: Callable[[], Awaitable[None]]) -> None:
    """Make one call of the environment. Its time counts from the moment that it may start."""
    timeout = episode.settings.step_timeout
    async with episode.slots.running_calls:
        task = asyncio.ensure_future(call())
        try:
            # Not `wait_for`, whose error looks like a timeout that the environment raised itself.
            in_time, _ = await asyncio.wait([task], timeout=timeout)
        finally:
            task.cancel()
    if not in_time:
        raise _EnvironmentFailed(f"the environment's {name} gave no answer in {timeout:g} s (step_timeout)")
    try:
        task.result()
    except InputError:
        raise
    except (ServerError, RewardNotFinite) as error:
        raise _EnvironmentFailed(str(error)) from error
    except (Exception, asyncio.CancelledError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise _EnvironmentFailed(
            f"the environment's {name} raised {type(error).__name__}: {error} ({place})"
        ) from error
