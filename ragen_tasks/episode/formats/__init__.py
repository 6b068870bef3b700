"""How a context is written and a reply is read."""

from ragen_tasks.episode.formats.agentic_rag_r1 import AgenticRagFormat
from ragen_tasks.episode.formats.base import Format
from ragen_tasks.episode.formats.raw import RawFormat
from ragen_tasks.episode.formats.search_r1 import SearchR1Format
from ragen_tasks.episode.formats.tags import TagsFormat
from ragen_tasks.episode.formats.tool_calls import ToolCallsFormat

#: The values of the key `format`.
FORMATS: dict[str, type[Format]] = {
    "tags": TagsFormat,
    "raw": RawFormat,
    "tool_calls": ToolCallsFormat,
    "search_r1": SearchR1Format,
    "agentic_rag_r1": AgenticRagFormat,
}
