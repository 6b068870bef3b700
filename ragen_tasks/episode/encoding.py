"""From a context to the tokens that a model is given, in evaluation and in training alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ragen_tasks.episode.template import template_of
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


def encode_prompt(
    messages: Sequence[Message],
    tokenizer: Any,
    template_kwargs: Mapping[str, Any],
    add_bos: bool | None = None,
    tools: Sequence[ToolSchema] = (),
) -> Prompt:
    """Write a context with the tokenizer's chat template, or as plain text if it has none, and encode it.

    Every context is encoded from its text, so an earlier reply may get other tokens than it was sampled in.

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
    text = render(messages, tools)
    starts_with_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    add_special_tokens = not has_template if add_bos is None else add_bos and not starts_with_bos
    return Prompt(messages, text, tokenizer.encode(text, add_special_tokens=add_special_tokens), tools)


def plain_prompt(messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
    """A conversation as plain text, for a model with no chat template."""
    if tools:
        raise InputError(
            "Native tool calls need a chat template or a chat API, and this model has neither. Set `format: tags`."
        )
    return "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in messages) + "Assistant:"
