"""From a context to the tokens that a model is given, in evaluation and in training alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ragen_tasks.episode.chat.reasoning import prefilled
from ragen_tasks.episode.chat.template import template_of
from ragen_tasks.episode.transcript import Message, ToolSchema
from ragen_tasks.errors import InputError

#: Where a model with no chat template starts to write the next user message itself.
PLAIN_STOP = "\n\nUser:"


class Prompt(NamedTuple):
    """One context, in as many forms as its policy has."""

    messages: Sequence[Message]
    text: str | None = None
    ids: list[int] | None = None
    tools: Sequence[ToolSchema] = ()  # for native function calling
    key: int | None = None  # of an agent's call, whose number depends on timing. Its seed is derived from this
    options: Mapping[str, Any] = {}  # an agent's `response_format` and `tool_choice`, if the policy takes them
    prefill: str = ""  # the end of `text`, and the start of the reply. A policy gives its reply with this in front


def with_prefill(messages: Sequence[Message], prefill: str | None) -> list[Message]:
    """A context that ends in the start of the reply. `prefix` is how the APIs of Mistral and DeepSeek mark that."""
    return [*messages, *([{"role": "assistant", "content": prefill, "prefix": True}] if prefill else [])]


def without_prefill(messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """The two parts that `with_prefill` joins."""
    return (messages[:-1], messages[-1]["content"]) if messages[-1].get("prefix") else (messages, "")


def prefill_after(text: str, prefill: str) -> str:
    """What a prompt lacks of a prefill, since its chat template may have opened the reasoning."""
    opened = prefilled(text)
    return prefill.removeprefix(opened).lstrip() if opened else prefill


def encode_prompt(
    messages: Sequence[Message],
    tokenizer: Any,
    template_kwargs: Mapping[str, Any],
    add_bos: bool | None = None,
    tools: Sequence[ToolSchema] = (),
) -> Prompt:
    """Write a context with the tokenizer's chat template, or as plain text if it has none, and encode it.

    Every context is encoded from its text, so an earlier reply may get other tokens than it was sampled in. A running
    text follows the template's opening of the assistant's turn, or with no template, the bare prompt.

    Args:
        messages: The context.
        tokenizer: One of transformers.
        template_kwargs: Passed to the chat template.
        add_bos: Whether the tokenizer adds its special tokens. By default only plain text gets them, since a template
            writes its own.
        tools: Those that the model may call natively.
    """
    has_template = bool(tokenizer.chat_template)
    render = template_of(tokenizer, template_kwargs).render if has_template else plain_prompt
    parts, (complete, prefill) = messages[-1].get("parts"), without_prefill(messages)
    if parts is None:
        text = render(complete, tools)
        text += (prefill := prefill_after(text, prefill))
    elif has_template:
        text = render(messages[:-1], tools)
    else:
        text = "\n\n".join(message["content"] for message in messages[:-1])
    starts_with_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    add_special_tokens = not has_template if add_bos is None else add_bos and not starts_with_bos
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    for part in parts or ():
        limit = part.get("max_tokens")
        text += first_tokens(part["content"], limit, tokenizer) if limit else part["content"]
        ids += tokenizer.encode(part["content"], add_special_tokens=False)[:limit]
    return Prompt(messages, text, ids, tools, prefill=prefill)


def first_tokens(text: str, count: int, tokenizer: Any) -> str:
    """As much of a text as its first `count` tokens cover. A character that they only begin is included."""
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return text if len(spans) <= count else text[: spans[count - 1][1]]


def plain_prompt(messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
    """A conversation as plain text, for a model with no chat template."""
    if tools:
        raise InputError(
            "Native tool calls need a chat template or a chat API, and this model has neither. Set `format: tags`."
        )
    return "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in messages) + "Assistant:"
