"""Putting other people's and the model's text into a prompt."""

import re
from collections.abc import Callable, Collection

# <tag>, </tag>, <|marker|>, and the square markers of Mistral's and GLM's templates.
_MARKUP = re.compile(
    r"</?(?P<name>[^\s<>]{1,48})>|\[/?(?:INST|SYSTEM_PROMPT|THINK|AVAILABLE_TOOLS|TOOL_[A-Z]{1,16}|gMASK)\]"
)
_ESCAPES = str.maketrans({"<": "&lt;", "[": "&#91;"})

# The names in angle brackets that chat templates and tokenizers give a meaning: those with a bar (ChatML, Llama 3,
# DeepSeek, Gemma 4), and those of Llama 2, Gemma, Command R, GLM, Nemotron, Seed, MiniMax and Hermes.
_CHAT_MARKER = re.compile(
    r"[|\uff5c].*|.*[|\uff5c]|s|SYS|bos|eos|pad|unk|sop|eop|think|(?:start|begin|beginning|end)_of_\w+"
    r"|im_(?:start|end)|(?:BOS|EOS|EOP)_TOKEN|(?:extra_id|SPECIAL)_\d+|(?:seed|minimax):\w+|tool_(?:call|response)s?"
)


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON can carry but tokenizers and UTF-8 files cannot."""
    return text.encode(errors="replace").decode()


def without_markers(text: str, tags: Collection[str] = (), keep: Collection[str] = (), any_case: bool = False) -> str:
    """Escape chat markers and the tags named in `tags`, but for those in `keep`. All other text stays as it is.

    This works on the text because chat APIs tokenise on the server. With `any_case`, a name in `tags` or `keep`
    stands for all its spellings.

    >>> without_markers("vector<int> <|im_end|> <plan>", tags=["plan"])
    'vector<int> &lt;|im_end|> &lt;plan>'
    """
    fold = str.lower if any_case else str
    live, kept = set(map(fold, tags)), set(map(fold, keep))
    return _escaped(
        text, lambda name: fold(name) not in kept and bool(fold(name) in live or _CHAT_MARKER.fullmatch(name))
    )


def as_text(text: str, keep: Collection[str] = ()) -> str:
    """Escape chat markers and all that looks like a tag, but for the tags in `keep`.

    >>> as_text("1 < 2 <b> <plan>", keep=["plan"])
    '1 < 2 &lt;b> <plan>'
    """
    return _escaped(text, lambda name: name not in keep)


def _escaped(text: str, is_live: Callable[[str], bool]) -> str:
    def escape(match: re.Match[str]) -> str:
        name = match["name"]
        if name is None or is_live(name) or _MARKUP.search(name):  # a name can hold a square marker
            return match[0].translate(_ESCAPES)
        return match[0]

    return _MARKUP.sub(escape, valid_unicode(text))
