"""Reading the responses of OpenAI-style and Anthropic servers."""

import re
from typing import Any

from ragen_tasks.harness.backends.base import Reply
from ragen_tasks.metrics import coarse_entropy

#: How OpenAI, Anthropic, vLLM, SGLang, llama.cpp and TGI say that a prompt is too long.
OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|maximum (context|model length)|(prompt|input) is too long|max_model_len"
    r"|`inputs` tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)


def read_response(body: Any) -> Reply:
    """The raw reply in a response. A LookupError, TypeError, AttributeError or ValueError says that there is none."""
    if body.get("error"):
        raise ValueError("an error")
    return _openai(body) if "choices" in body else _anthropic(body)


def _openai(body: dict[str, Any]) -> Reply:
    [choice] = body["choices"]
    finish, usage = choice.get("finish_reason"), body.get("usage") or {}
    if finish in ("error", "abort", "content_filter"):
        raise ValueError(finish)
    steps = _top_logprobs(choice.get("logprobs") or {})
    return Reply(
        text=_text(choice["message"].get("content") if "message" in choice else choice["text"]),
        prompt_tokens=usage.get("prompt_tokens"),
        reply_tokens=usage.get("completion_tokens", len(steps) or None),
        cut=None if finish is None else finish == "length",
        # Hidden reasoning counts as tokens but has no log-probabilities, so its share is the mean of the others'.
        entropy=sum(map(coarse_entropy, steps)) / len(steps) * usage.get("completion_tokens", len(steps))
        if steps and all(steps)
        else None,
    )


def _top_logprobs(logprobs: dict[str, Any]) -> list[list[float]]:
    if "content" in logprobs:
        return [[top["logprob"] for top in step.get("top_logprobs") or ()] for step in logprobs["content"] or ()]
    return [list((step or {}).values()) for step in logprobs.get("top_logprobs") or ()]


def _anthropic(body: dict[str, Any]) -> Reply:
    stop, usage = body.get("stop_reason"), body.get("usage") or {}
    read = [count or 0 for name, count in usage.items() if name.endswith("input_tokens")]  # cached ones stand apart
    return Reply(
        text=_text(list(body["content"])),
        prompt_tokens=sum(read) if read else None,
        reply_tokens=usage.get("output_tokens"),
        cut=None if stop is None else stop in ("max_tokens", "model_context_window_exceeded"),
    )


def _text(content: Any) -> str:
    """Null is an empty reply. Of a list of blocks, those that are not text, such as thinking, are dropped."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(block["text"] for block in content if block.get("type", "text") == "text")
