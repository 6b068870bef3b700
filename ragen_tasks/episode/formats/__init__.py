"""How a context is written and a reply is read."""

from ragen_tasks.episode.formats.base import Format
from ragen_tasks.episode.formats.raw import RawFormat
from ragen_tasks.episode.formats.tags import TagsFormat
from ragen_tasks.episode.formats.tool_calls import ToolCallsFormat

#: The values of the key `format`.
FORMATS: dict[str, type[Format]] = {"tags": TagsFormat, "raw": RawFormat, "tool_calls": ToolCallsFormat}
