"""The entries of the key `tools`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from ragen_tasks.errors import InputError, Settings
from ragen_tasks.user_code.loading import with_absolute_path
from ragen_tasks.utils.secrets import refuse_secrets

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class McpSettings(Settings):
    """One MCP server. Results record these keys, so they name environment variables and hold no secret."""

    command: tuple[str, ...] | None = Field(None, min_length=1)  # starts a server that speaks over stdio
    cwd: Path | None = None  # by default, the YAML's folder
    pass_env: tuple[VariableName, ...] = ()  # what the command inherits, beside PATH, HOME and the like
    url: str | None = Field(None, pattern=r"^https?://")  # of a server that speaks streamable HTTP
    token_env: VariableName | None = None  # holds its bearer token
    only: tuple[str, ...] | None = Field(None, min_length=1)  # the tools to offer; by default, all

    @model_validator(mode="after")
    def _name_one_server(self) -> "McpSettings":
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` or `url`")
        refuse_secrets(self.url or " ".join(self.command or ()))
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


def with_absolute_paths(entry: Any, resolve: Callable[[str], Path]) -> Any:
    """An entry as a YAML gave it, with its file or its command's folder resolved."""
    server = entry.get("mcp") if isinstance(entry, Mapping) else None
    if isinstance(server, Mapping) and server.get("command"):
        with suppress(InputError):  # where the YAML's folder is unknown, the command runs in the current one
            return {**entry, "mcp": {**server, "cwd": resolve(str(server.get("cwd") or "."))}}
    return with_absolute_path(entry, resolve)
