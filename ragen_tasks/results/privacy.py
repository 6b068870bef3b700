"""What may be published of a run's arguments. Text is withheld unless it is known to be harmless."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ragen_tasks.utils.secrets import hide, secrets_in

#: The arguments that name a model, in the order in which lm-eval looks at them.
MODEL_KEYS = ("peft", "delta", "pretrained", "model", "path", "engine")

_NAMES = (*MODEL_KEYS, "tokenizer")
_WORDS = (
    *("dtype", "revision", "tokenizer_revision", "subfolder", "device", "backend", "batch_size", "quantization"),
    *("tokenizer_backend", "tokenizer_mode", "attn_implementation", "kv_cache_dtype", "add_bos_token", "max_length"),
    *("reasoning_effort", "effort", "verbosity", "type"),
)
_TAGS = ("think_end_token", "eos_string")
_NESTED = ("chat_template_args", "chat_template_kwargs", "thinking", "reasoning", "extra_body")

_SECRET = re.compile(
    r"(api_?key|(^|_)(key|token|secret|password|passwd|auth\w*|credentials?|headers?|cookies?))$", re.I
)
_WORD = re.compile(r"\w[\w.:+-]{0,63}")
_TAG = re.compile(r"[<\[]\S{1,30}[>\]]|\d{1,9}")
_NAME = re.compile(r"[A-Za-z0-9][\w.+@-]*(/[\w.+@-]+)*(:[\w.-]+)*")
_NUMBER = re.compile(r"\d{1,6}(\.\d{1,6})?|[Tt]rue|[Ff]alse")


def public_arguments(arguments: Mapping[str, Any], near: Path) -> dict[str, Any]:
    """The arguments without secrets, and with a placeholder for each address, path and unknown text.

    `near` is the results file. A relative path is looked for from each folder above it.
    """
    public: dict[str, Any] = {}
    for key, value in arguments.items():
        if key in _NESTED and isinstance(value, Mapping):
            public[key] = public_arguments(value, near)
        elif _is_public(key, value, near):
            public[key] = value
        elif not _SECRET.search(key):  # lm-eval reads keys from the environment
            public[key] = placeholder(key)
    return public


def without_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with *** for each key, and all else as it is."""
    masked: dict[str, Any] = {}
    for key, value in arguments.items():
        if _is_secret(key, value):
            masked[key] = "***"
        elif isinstance(value, Mapping):
            masked[key] = without_secrets(value)
        else:
            masked[key] = hide(value) if isinstance(value, str) else value
    return masked


def secret_values(arguments: Mapping[str, Any], all_are_secret: bool = False) -> list[str]:
    """What `without_secrets` masks, in each spelling, the longest first."""
    found = []
    for key, value in arguments.items():
        is_secret = all_are_secret or _is_secret(key, value)
        if isinstance(value, Mapping):
            found += secret_values(value, is_secret)
        else:
            found += secrets_in(str(value) if "://" in str(value) else "", [str(value)] if is_secret else [])
    return sorted(set(found), key=lambda text: (-len(text), text))


def _is_secret(key: object, value: Any) -> bool:
    is_a_word = key in (*_TAGS, *_WORDS) or value is None or isinstance(value, bool)
    return not is_a_word and bool(_SECRET.search(str(key).replace("-", "_")))


def placeholder(key: str) -> str:
    return f"YOUR_{key.upper()}"


def public_model_name(arguments: Mapping[str, Any], near: Path) -> str | None:
    """None for a model that was loaded from a folder."""
    key = next((key for key in MODEL_KEYS if key in arguments), None)
    return str(arguments[key]) if key and _is_public(key, arguments[key], near) else None


def private_texts(arguments: Mapping[str, Any], near: Path) -> list[str]:
    """The keys, addresses and paths among the arguments, the longest first. Shorter than 8, they could be words."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, Mapping | list | tuple):
            for inner in value.values() if isinstance(value, Mapping) else value:
                yield from texts(inner)
        else:
            yield str(value).removeprefix("Bearer ")
            yield from re.findall(r"(?<=://)[^/]+", str(value))
            yield from secrets_in(str(value)) if "://" in str(value) else ()

    found: set[str] = set()
    for key, value in arguments.items():
        if not _is_public(key, value, near):
            found |= {text for text in texts(value) if _SECRET.search(key) or not text.isalpha()}
    return sorted((text for text in found if len(text) >= 8), key=lambda text: (-len(text), text))


def _is_public(key: str, value: Any, near: Path) -> bool:
    if value is None or isinstance(value, bool):
        return True
    if key in _NAMES:
        return isinstance(value, str) and _is_name(key, value, near)
    if key in (*_WORDS, *_TAGS):
        return bool((_WORD if key in _WORDS else _TAG).fullmatch(str(value)))
    return not _SECRET.search(key) and (isinstance(value, int | float) or bool(_NUMBER.fullmatch(str(value))))


def _is_name(key: str, value: str, near: Path) -> bool:
    """Whether this names a model on a hub or an API. `runs/best` has that form too, so the disk decides."""
    if len(value) > 120 or not _NAME.fullmatch(value) or (key != "model" and value.count("/") > 1):
        return False
    # lm-eval names its output folder after the model, so a folder counts only if it holds one.
    places = (folder / value for folder in (Path.cwd(), *near.resolve().parents))
    return not any(place.is_file() or any(place.glob("*config.json")) for place in places)
