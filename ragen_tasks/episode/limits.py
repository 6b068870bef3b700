"""The limits on each call of an episode: the context's length for the policy's, and time for the environment's."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.episode import Episode, RewardNotFinite
from ragen_tasks.episode.policy import Policy, Reply
from ragen_tasks.episode.transcript import Turn
from ragen_tasks.errors import InputError, ServerError, raised_in_words

T = TypeVar("T")

#: When a run is given up, a call may still take this long. An interrupted environment may not be fit to close.
_GRACE_SECONDS = 1.0


class EpisodeFailed(Exception):
    """The environment or the agent raised, hung or gave no number."""


async def ask(episode: Episode, policy: Policy, prompt: Prompt) -> Reply | None:
    """The policy's reply. It is an overflow if the prompt leaves no room for a complete one."""
    if prompt.ids is not None and _overflows(len(prompt.ids), episode, policy):
        return Reply(overflow=True)
    reply = await policy.reply(prompt, episode)
    if reply and prompt.ids is not None:
        return reply._replace(prompt_tokens=len(prompt.ids))
    if reply and _overflows(reply.prompt_tokens, episode, policy):  # a chat API tells the length only now
        return reply._replace(overflow=True)
    return reply


def count_tokens(turn: Turn, reply: Reply) -> None:
    """Record what the policy knows of its call."""
    turn.prompt_tokens, turn.reply_tokens = reply.prompt_tokens, reply.reply_tokens
    turn.cut, turn.entropy = reply.cut, reply.entropy


def _overflows(prompt_tokens: int | None, episode: Episode, policy: Policy) -> bool:
    settings = episode.settings
    limit = min(settings.max_context_tokens, policy.context_limit or settings.max_context_tokens)
    return prompt_tokens is not None and prompt_tokens + settings.max_tokens > limit


async def guarded(episode: Episode, name: str, call: Callable[[], Awaitable[T]], tool_calls: int = 0) -> T:
    """Make one call of the environment. Its time counts from the moment that it may start.

    Args:
        episode: Whose environment it is.
        name: Of the call, for messages.
        call: Makes it.
        tool_calls: How many calls of the user's tools it holds. Each has a time limit of its own.
    """
    timeout = episode.settings.step_timeout
    async with episode.slots.running_calls:
        task = asyncio.ensure_future(call())
        try:
            # Not `wait_for`, whose error looks like a timeout that the environment raised itself.
            seconds = timeout and timeout + tool_calls * episode.settings.tool_timeout
            in_time, _ = await asyncio.wait([task], timeout=seconds)
        except asyncio.CancelledError:
            await asyncio.wait([task], timeout=_GRACE_SECONDS)
            raise
        finally:
            task.cancel()
    if not in_time:
        raise EpisodeFailed(f"the environment's {name} gave no answer in {timeout:g} s (step_timeout)")
    try:
        return task.result()
    except InputError:
        raise
    except (ServerError, RewardNotFinite) as error:
        raise EpisodeFailed(str(error)) from error
    except (Exception, asyncio.CancelledError) as error:
        raise EpisodeFailed(f"the environment's {name} raised {raised_in_words(error)}") from error
