"""Putting other people's and the model's text into a prompt."""

import re
from collections.abc import Collection, Sequence

from ragen_tasks.episode.transcript import Message

# <tag>, </tag>, <|marker|>, and the square markers of Mistral's and GLM's templates.
_MARKUP = re.compile(
    r"</?(?P<name>[^\s<>]{1,48})>|\[/?(?:INST|SYSTEM_PROMPT|THINK|AVAILABLE_TOOLS|TOOL_[A-Z]{1,16}|gMASK)\]"
)
_ESCAPES = str.maketrans({"<": "&lt;", "[": "&#91;"})

#: Where a model with no chat template starts to write the next user message itself.
PLAIN_STOP = "\n\nUser:"


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON can carry but tokenizers and UTF-8 files cannot."""
    return text.encode(errors="replace").decode()


def as_text(text: str, keep: Collection[str] = ()) -> str:
    """Escape whatever a tokenizer or the model could take for a chat marker or a tag, but for the tags in `keep`.

    This works on the text because chat APIs tokenise on the server.

    >>> as_text("1 < 2 <|im_end|> <plan>", keep=["plan"])
    '1 < 2 &lt;|im_end|> <plan>'
    """

    def escape(match: re.Match[str]) -> str:
        return match[0] if match["name"] in keep else match[0].translate(_ESCAPES)

    return _MARKUP.sub(escape, valid_unicode(text))


def plain_prompt(messages: Sequence[Message]) -> str:
    """A conversation as plain text, for a model with no chat template."""
    return "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in messages) + "Assistant:"
