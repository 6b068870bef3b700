"""MCP servers as tools, through the `mcp` SDK."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, NamedTuple

import httpx

from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.toolbox.base import ToolResult, ToolSource, timed_out
from ragen_tasks.episode.toolbox.settings import McpSettings
from ragen_tasks.errors import InputError, ServerError, needing_extra, suggest
from ragen_tasks.utils.remote import may_use_proxy
from ragen_tasks.utils.secrets import hide, public_url, secrets_in
from ragen_tasks.utils.threads import on_background_loop

with needing_extra("mcp"):
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

#: Seconds for a server to start and list its tools.
CONNECT_TIMEOUT = 100


class _Connection(NamedTuple):
    client: mcp.Client
    tools: dict[str, Any]  # the SDK's, by the names that the model calls them


class McpServer(ToolSource):
    """One connection, which all episodes of a process share. After it breaks, the next call makes a new one.

    Args:
        settings: Which server.
        timeout: For each call, in seconds.
    """

    def __init__(self, settings: McpSettings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._name = public_url(settings.url) if settings.url else " ".join(settings.command or ())
        self._variables = {name: _variable(name) for name in (*settings.pass_env, settings.token_env) if name}
        self._secrets = secrets_in(settings.url or "", self._variables.values())
        self._program = settings.command and _find_program(settings)
        self._connecting: asyncio.Future[_Connection] | None = None
        self._holder: asyncio.Task[None] | None = None

    def for_episode(self, instance: Mapping[str, Any]) -> ToolSource:
        """Episodes share the server."""
        return self

    async def open(self) -> list[Tool]:
        connection = await on_background_loop(self._connection())
        return [
            Tool(name, "arguments", " ".join((own.description or f"calls {name}.").split()), schema=own.input_schema)
            for name, own in connection.tools.items()
        ]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        return await on_background_loop(self._call(name, dict(arguments)))

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        connection, holder = await self._connection(), self._holder
        try:
            call = connection.client.call_tool(connection.tools[name].name, arguments)
            result = await asyncio.wait_for(call, self._timeout)
        except asyncio.TimeoutError:
            return timed_out(name, self._timeout)
        except Exception as error:
            if isinstance(error, mcp.MCPError) and error.code == mcp.types.INVALID_PARAMS:
                return ToolResult(f"Error in the arguments of {name}. {error}", is_refused=True)
            if isinstance(error, mcp.MCPError) and await self._answers(connection):
                return ToolResult(f"Error: {error}", is_error=True)
            if holder and holder is self._holder:
                self._disconnect()
            raise self._failure(error) from None
        text = "\n".join(map(_as_text, result.content))
        return ToolResult(hide(text, self._secrets) if self._secrets else text, is_error=bool(result.is_error))

    async def _answers(self, connection: _Connection) -> bool:
        """Whether the server is still there, so that an error was the tool's own."""
        try:
            await asyncio.wait_for(connection.client.session.list_tools(), self._timeout)
        except Exception:
            return False
        return True

    async def _connection(self) -> _Connection:
        if self._connecting is None or self._holder is None or self._holder.done():
            self._connecting = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._connecting))
        try:
            return await asyncio.wait_for(asyncio.shield(self._connecting), CONNECT_TIMEOUT)
        except asyncio.TimeoutError:
            self._disconnect()
            raise ServerError(f"The MCP server {self._name} did not start in {CONNECT_TIMEOUT} s.") from None

    def _disconnect(self) -> None:
        if self._holder:
            self._holder.cancel()
        self._holder = None

    async def _hold(self, connecting: asyncio.Future[_Connection]) -> None:
        """The SDK needs the task that opens a connection to close it too."""
        try:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(mcp.Client(await self._transport(stack)))
                listed = await _list_tools(client)
                try:
                    connecting.set_result(_Connection(client, self._chosen(listed)))
                except InputError as error:
                    connecting.set_exception(error)
                    return
                await asyncio.Event().wait()
        except Exception as error:
            if not connecting.done():
                connecting.set_exception(self._failure(error))

    async def _transport(self, stack: AsyncExitStack) -> Any:
        settings = self._settings
        if settings.command:
            arguments, folder = list(settings.command[1:]), settings.cwd
            return mcp.StdioServerParameters(
                command=str(self._program), args=arguments, env=self._variables, cwd=folder
            )
        assert settings.url
        headers = {"Authorization": f"Bearer {self._variables[settings.token_env]}"} if settings.token_env else {}
        http = httpx2.AsyncClient(headers=headers, timeout=None, trust_env=may_use_proxy(httpx.URL(settings.url)))
        return streamable_http_client(settings.url, http_client=await stack.enter_async_context(http))

    def _chosen(self, listed: list[Any]) -> dict[str, Any]:
        by_name = {tool.name: tool for tool in listed}
        if not by_name:
            raise InputError(f"tools: the MCP server {self._name} offers no tools.")
        for name in self._settings.only or ():
            if name not in by_name:
                raise InputError(f"tools: the MCP server {self._name} has no tool {name!r}. {suggest(name, by_name)}")
        # Chat APIs allow fewer characters in a name than MCP does.
        return {re.sub(r"[^A-Za-z0-9_-]", "_", name): by_name[name] for name in self._settings.only or by_name}

    def _failure(self, error: BaseException) -> ServerError:
        while inner := getattr(error, "exceptions", None):  # of a task group
            error = inner[0]
        return ServerError(hide(f"The MCP server {self._name} failed: {type(error).__name__}: {error}", self._secrets))


#: Tasks that name the same server share it. A process's servers end with it, when their input closes.
open_server = cache(McpServer)
os.register_at_fork(after_in_child=open_server.cache_clear)


async def _list_tools(client: mcp.Client) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _variable(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"tools: an MCP server needs the environment variable {name}, which is not set.")
    return os.environ[name]


def _find_program(settings: McpSettings) -> str:
    """`python` is the running one, which has the user's packages even if its environment is not activated."""
    assert settings.command
    program = sys.executable if settings.command[0] == "python" else settings.command[0]
    found = shutil.which(settings.cwd / program if settings.cwd and os.sep in program else program)
    if found is None:
        raise InputError(f"tools: an MCP server's command {program!r} was not found. Install it, or give its path.")
    return str(found)


def _as_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"({block.type} content, which cannot be shown)" if text is None else text
