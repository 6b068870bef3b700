"""Reading the responses of OpenAI-style and Anthropic servers."""

import re
from typing import Any

from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.episode.prompt import joined
from ragen_tasks.harness.backends.base import Reply
from ragen_tasks.metrics import coarse_entropy
from ragen_tasks.remote.completions import only_choice
from ragen_tasks.results.marks import count_slack


def read_response(body: Any, max_tokens: int) -> Reply:
    """The raw reply in a response. A LookupError, TypeError, AttributeError or ValueError says that there is none.

    A reply that the server truncated short of `max_tokens` is an overflow.
    """
    reply = _openai(_refusal_as_reply(body)) if "choices" in body else _anthropic(body)
    reply = reply._replace(model=body["model"] if isinstance(body.get("model"), str) else None)
    # Gemini's hidden reasoning counts towards the limit, and shows only in the total.
    total = _count((body.get("usage") or {}).get("total_tokens"))
    generated = max(reply.reply_tokens or 0, total - reply.prompt_tokens if total and reply.prompt_tokens else 0)
    is_counted = generated or (reply.reply_tokens == 0 and reply.prompt_tokens and not reply.text)
    return reply._replace(overflow=bool(reply.cut and is_counted and is_short(generated, max_tokens)))


def unreadable_call(error: str) -> str:
    """The reply that stands for a call which the server could not read, with what the model wrote if that is told."""
    written = re.search(r'"failed_generation":\s*("(?:[^"\\]|\\.)*")', error)
    return f"<tool_call>{written[1].replace('<', '&lt;') if written else ''}</tool_call>"


def _refusal_as_reply(body: dict[str, Any]) -> dict[str, Any]:
    """A refusal is what the model had to say, and so is a call that the server could not read."""
    [choice] = body["choices"]
    finish, message = str(choice.get("finish_reason")).lower(), choice.get("message") or {}
    if "malformed_function_call" in finish:
        text = unreadable_call("")
    elif finish.startswith(("content_filter", "refusal")) or message.get("refusal"):
        text = message.get("refusal") or ""
    else:
        return body
    return {**body, "choices": [{"message": {"content": text}, "finish_reason": "stop"}]}


def is_short(reply_tokens: int, max_tokens: int) -> bool:
    """Whether a reply of this length cannot have reached the limit."""
    return reply_tokens < max_tokens - count_slack(max_tokens)


def _openai(body: dict[str, Any]) -> Reply:
    choice = only_choice(body)
    finish, usage = choice.get("finish_reason"), body.get("usage") or {}
    steps = _top_logprobs(choice.get("logprobs") or {})
    tokens = _count(usage.get("completion_tokens", len(steps) or None))
    return Reply(
        text=_message_text(choice["message"]) if "message" in choice else _text(choice["text"]),
        prompt_tokens=_count(usage.get("prompt_tokens")),
        reply_tokens=tokens,
        cut=None if finish is None else finish in ("length", "model_length"),
        # Hidden reasoning counts as tokens but has no log-probabilities, so its share is the mean of the others'.
        entropy=sum(map(coarse_entropy, steps)) / len(steps) * (tokens or len(steps)) if steps and all(steps) else None,
    )


def _message_text(message: dict[str, Any]) -> str:
    """Native calls are written into the text, so that episodes, caches and transcripts have one form of a reply."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [write_call(function["name"], function.get("arguments") or {}) for function in functions]
    return joined("\n", _text(message.get("content")), *calls)


def _count(value: Any) -> int | None:
    """Some servers write their counts as strings, and some write -1 for one that they lack."""
    try:
        count = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return count if count >= 0 else None


def _top_logprobs(logprobs: dict[str, Any]) -> list[list[float]]:
    if "content" in logprobs:
        return [[top["logprob"] for top in step.get("top_logprobs") or ()] for step in logprobs["content"] or ()]
    return [list((step or {}).values()) for step in logprobs.get("top_logprobs") or ()]


def _anthropic(body: dict[str, Any]) -> Reply:
    stop, usage = body.get("stop_reason"), body.get("usage") or {}
    blocks = [] if stop == "refusal" else list(body["content"])
    calls = [write_call(block["name"], block["input"]) for block in blocks if block.get("type") == "tool_use"]
    # Cached tokens are counted apart.
    read = [_count(count) or 0 for name, count in usage.items() if name.endswith("input_tokens")]
    return Reply(
        text=joined("\n", _text(blocks), *calls),
        prompt_tokens=sum(read) if read else None,
        reply_tokens=_count(usage.get("output_tokens")),
        cut=None if stop is None else stop in ("max_tokens", "model_context_window_exceeded"),
    )


def _text(content: Any) -> str:
    """Null is an empty reply. Of a list of blocks, those that are not text, such as thinking, are dropped."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(block["text"] for block in content if block.get("type", "text") == "text")
