"""Replies of an API in the --use_cache files of release 0.1.0, which recorded nothing as imposed."""

from ragen_tasks.episode import Reply
from ragen_tasks.remote.completions import DROPPED
from ragen_tasks.results.marks import count_slack

#: A model whose name holds one of these got temperature 1 and no `stop` from lm-eval's `OpenAIChatCompletion`.
_REASONING_NAMES = ("o1", "o3", "o4", "5")


def current_reply(reply: Reply, max_tokens: int, temperature: float, openai_model: str) -> Reply | None:
    """A stored reply as it would be kept now. None for one that a server cut early, which is an overflow."""
    if reply.imposed is not None:
        return reply
    if reply.cut and reply.reply_tokens and reply.reply_tokens < max_tokens - count_slack(max_tokens):
        return None
    if any(part in openai_model for part in _REASONING_NAMES):
        return reply._replace(imposed={**({} if temperature == 1 else {"temperature": "set to 1"}), "stop": DROPPED})
    return reply
