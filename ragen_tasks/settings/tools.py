"""The entries of the key `tools`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Settings, Trait, key

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class McpSettings(Settings):
    """One MCP server. Results record these keys, so they name environment variables and hold no secret."""

    command: tuple[str, ...] | None = key("Starts a server on stdio", Trait.SECRET, default=None, min_length=1)
    cwd: Path | None = None  # by default, the YAML's folder
    pass_env: tuple[VariableName, ...] = ()  # what the command inherits, beside PATH, HOME and the like
    url: str | None = key("Of a server on streamable HTTP", Trait.SECRET, default=None, pattern=r"^https?://")
    token_env: VariableName | None = None  # holds its bearer token
    only: tuple[str, ...] | None = Field(None, min_length=1)  # the tools to offer; by default, all

    @model_validator(mode="after")
    def _name_one_server(self) -> "McpSettings":
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` or `url`")
        if self.url and (self.cwd or self.pass_env):
            raise ValueError("`cwd` and `pass_env` are for a `command`. Remove them")
        if self.command and self.token_env:
            raise ValueError("`token_env` is for a `url`. A command gets the variables in `pass_env`")
        return self


class McpEntry(Settings):
    """`{mcp: {...}}`"""

    mcp: McpSettings


def parse_entry(entry: Any) -> str | McpEntry:
    """One entry of `tools`, validated."""
    if isinstance(entry, Mapping):
        return McpEntry.parse(entry, "in an entry")
    if isinstance(entry, McpEntry) or (isinstance(entry, str) and ":" in entry):
        return entry
    raise InputError(
        f"{entry!r} must be file.py:function, file.py:Class, {{mcp: {{command: [...]}}}} or {{mcp: {{url: ...}}}}. "
        "A question task has its search unless env.mode is no_retrieval"
    )
