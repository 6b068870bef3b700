"""The limit on each call of the policy: the context's length."""

from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.episode.episode import Episode
from ragen_tasks.episode.policy import Policy, Reply
from ragen_tasks.episode.transcript import Turn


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
