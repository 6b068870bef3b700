"""Reading a task's YAML, strictly and within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from ragen_tasks.data.text import open_text
from ragen_tasks.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 50
MAX_VALUES = 1_000_000  # with every alias written out

_HINTS = {
    r"^ *\t": "is indented with a tab. Use spaces.",
    r"(^ *|:)\xa0": "has a no-break space. Type a plain one.",
    r"^```": "is a Markdown code fence. Remove it.",
}


def read_yaml(path: Path) -> dict[str, Any]:
    """The keys of one file, without those that it extends."""
    with open_text(path) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} has over {MAX_BYTES >> 20} MiB, the limit for a task. Move data to a file.")
    try:
        config = yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not text, at character {error.position}. Save the file in UTF-8.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}{_hint(text)}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold keys and values, such as `task: my_task`.")
    return config


def _hint(text: str) -> str:
    """Causes that are hard to see in an editor, or that PyYAML's message does not name."""
    for pattern, fix in _HINTS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f"\nLine {line} {fix}"
    return ""


class _Loader(yaml.SafeLoader):
    """Reads lm-eval's `!function` as text, and imports nothing."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count what an alias stands for, since a few lines of them can stand for billions of values."""
        line, before = self.peek_event().start_mark.line + 1, self._values
        if self._depth >= MAX_DEPTH:
            raise yaml.YAMLError(f"line {line} is nested over {MAX_DEPTH} deep, which is the limit.")
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._sizes.get(node, MAX_VALUES) if is_alias else 1  # one that holds itself has no size yet
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"by line {line}, its aliases stand for over {MAX_VALUES:,} values. Use fewer.")
        self._sizes.setdefault(node, self._values - before)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, of which PyYAML would silently keep the last."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}. Keep one of them.")
            seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:  # such as the date 2026-13-01
            raise yaml.YAMLError(f"line {node.start_mark.line + 1}: {error}. Put the value in quotes.") from None


_Loader.add_constructor("!function", lambda _, node: node.value)
