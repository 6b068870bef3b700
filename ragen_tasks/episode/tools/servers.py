"""MCP servers as tools, through the `mcp` SDK."""

import asyncio
import base64
import json
import os
import re
import shutil
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from ragen_tasks.episode.chat.values import read_json
from ragen_tasks.episode.tool import MAX_NAME, NAME, Tool, ToolResult, ToolSource, timed_out
from ragen_tasks.errors import InputError, needing_extra, suggest
from ragen_tasks.remote.retries import may_use_proxy
from ragen_tasks.settings.tools import McpSettings
from ragen_tasks.user_code import tether
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.utils.secrets import hide, public_url, secrets_in, variables_in, with_variables
from ragen_tasks.utils.threads import on_background_loop

with needing_extra("mcp"):
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

#: Seconds for a server to start and list its tools.
CONNECT_TIMEOUT = 100
#: Seconds for a server to show, after an error or a time-out, that it is still there.
PROBE_TIMEOUT = 5


class _Broke(ConnectionError):
    """The connection ended during a call."""


class _Connection(NamedTuple):
    client: mcp.Client
    tools: dict[str, Any]  # the SDK's, by the names that the model calls them
    holder: asyncio.Task[Any]  # the connection lasts while this runs


class McpServer(ToolSource):
    """One connection, which all episodes of a process share. One that breaks or hangs is made anew.

    Args:
        settings: Which server.
        timeout: For each call, in seconds.
    """

    def __init__(self, settings: McpSettings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._name = public_url(settings.url) if settings.url else " ".join(settings.command or ())
        self._variables = {name: _variable(name) for name in (*settings.pass_env, settings.token_env) if name}
        self._url = with_variables(settings.url or "")
        self._secrets = secrets_in(self._url, [*self._variables.values(), *variables_in(settings.url or "")])
        self._program = settings.command and _find_program(settings)
        self._connecting: asyncio.Future[_Connection] | None = None
        self._holder: asyncio.Task[None] | None = None
        self._runner = Runner(f"the MCP server {self._name}", timeout)
        self._suspects, self._in_flight, self._was_late = asyncio.Lock(), 0, False

    def for_episode(self, instance: Mapping[str, Any]) -> ToolSource:
        """Episodes share the server."""
        return self

    async def open(self) -> list[Tool]:
        connection = await on_background_loop(self._runner.patiently(self._connection))
        return [
            Tool(name, "arguments", " ".join((own.description or f"calls {name}.").split()), schema=own.input_schema)
            for name, own in connection.tools.items()
        ]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        return await on_background_loop(self._runner.patiently(partial(self._call, name, dict(arguments))))

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """The calls that were running when the server ended are made again, alone, to see if one of them ends it."""
        async with self._suspects:
            pass
        with suppress(_Broke):
            return await self._attempt(name, arguments)
        async with self._suspects:
            while self._in_flight:
                await asyncio.sleep(0.01)
            with suppress(_Broke):
                return await self._attempt(name, arguments)
            await self._connection()  # or the server is just down
        return ToolResult(f"Error: this call of {name} ended its server.", is_error=True)

    async def _attempt(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        self._in_flight += 1
        try:
            connection = await self._connection()
            call = partial(connection.client.call_tool, connection.tools[name].name, arguments)
            try:
                result = await self._runner.timed(partial(_while_running, connection.holder, call))
            except Exception as error:
                return await self._after(error, name, connection)
        finally:
            self._in_flight -= 1
        self._was_late = False
        text = _result_as_text(result)
        return ToolResult(hide(text, self._secrets) if self._secrets else text, is_error=bool(result.is_error))

    async def _after(self, error: Exception, name: str, connection: _Connection) -> ToolResult:
        """What an error of a call comes to. A second time-out in a row may be the first one's doing."""
        words, is_late = hide(str(error), self._secrets), isinstance(error, TookTooLong)
        if isinstance(error, mcp.MCPError) and error.code == mcp.types.INVALID_PARAMS:
            return ToolResult(f"Error in the arguments of {name}. {words}", is_refused=True)
        is_the_calls = not self._was_late if is_late else isinstance(error, mcp.MCPError)
        if is_the_calls and connection.holder is self._holder and await self._answers(connection):
            self._was_late = is_late
            return timed_out(name, self._timeout) if is_late else ToolResult(f"Error: {words}", is_error=True)
        if connection.holder is self._holder:
            self._disconnect()
            if is_late and is_the_calls:
                return timed_out(name, self._timeout)
        raise _Broke

    async def _answers(self, connection: _Connection) -> bool:
        try:
            await asyncio.wait_for(connection.client.session.list_tools(), min(self._timeout, PROBE_TIMEOUT))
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
            raise ConnectionError(f"it did not start in {CONNECT_TIMEOUT} s") from None

    def _disconnect(self) -> None:
        if self._holder:
            self._holder.cancel()
        self._holder, self._was_late = None, False

    async def _hold(self, connecting: asyncio.Future[_Connection]) -> None:
        """The SDK needs the task that opens a connection to close it too."""
        holder = asyncio.current_task()
        assert holder
        try:
            async with AsyncExitStack() as stack:
                # A result that does not fit the server's own output schema is still what the tool had to say.
                client = mcp.Client(await self._transport(stack), validate_tool_results=False)
                await stack.enter_async_context(client)
                listed = await _list_tools(client)
                try:
                    connecting.set_result(_Connection(client, self._chosen(listed), holder))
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
            own = [re.sub(r"\$(\w+)", lambda at: self._variables.get(at[1], at[0]), a) for a in settings.command[1:]]
            arguments = ["-IS", tether.__file__, str(os.getpid()), str(self._program), *own]
            folder = settings.cwd
            return mcp.StdioServerParameters(command=sys.executable, args=arguments, env=self._variables, cwd=folder)
        headers = {"Authorization": f"Bearer {self._variables[settings.token_env]}"} if settings.token_env else {}
        http = httpx2.AsyncClient(headers=headers, timeout=None, trust_env=may_use_proxy(self._url))
        return streamable_http_client(self._url, http_client=await stack.enter_async_context(http))

    def _chosen(self, listed: list[Any]) -> dict[str, Any]:
        by_name = {tool.name: tool for tool in listed}
        if not by_name:
            raise InputError(f"tools: the MCP server {self._name} offers no tools.")
        for name in self._settings.only or ():
            if name not in by_name:
                raise InputError(f"tools: the MCP server {self._name} has no tool {name!r}. {suggest(name, by_name)}")
        # Chat APIs allow fewer characters in a name than MCP does. Names that need no change are given out first.
        chosen, names = self._settings.only or by_name, dict[str, str]()
        for name in sorted(chosen, key=lambda name: not re.fullmatch(NAME, name)):
            plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_NAME]
            numbered = (f"{plain[: MAX_NAME - 4]}_{number}" for number in count(2))
            taken = {own.lower() for own in names.values()}
            names[name] = next(own for own in chain([plain], numbered) if own.lower() not in taken)
        return {names[name]: by_name[name] for name in chosen}

    def _failure(self, error: BaseException) -> ConnectionError:
        while inner := getattr(error, "exceptions", None):  # of a task group
            error = inner[0]
        return ConnectionError(hide(f"{type(error).__name__}: {error}", self._secrets))


#: Tasks that name the same server share it.
open_server = cache(McpServer)
os.register_at_fork(after_in_child=open_server.cache_clear)


async def _while_running(holder: asyncio.Task[None], call: Callable[[], Awaitable[Any]]) -> Any:
    task = asyncio.ensure_future(call())
    try:
        await asyncio.wait([task, holder], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise _Broke
        return task.result()
    finally:
        task.cancel()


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
    return str(Path(found).absolute())


def _result_as_text(result: Any) -> str:
    """Structured content is left out only where a text block says the same, as MCP asks servers to do."""
    texts, structured = list(map(_block_as_text, result.content)), result.structured_content
    if structured is not None and not _is_repeated(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(texts).strip()
    if result.is_error and not text.lower().startswith("error"):
        return f"Error: {text or 'the tool gave no reason.'}"
    return text


def _is_repeated(structured: Any, texts: list[str]) -> bool:
    """The SDKs wrap a result that is no object under the key "result", and give a list a block for each item."""

    def says(text: str, value: Any) -> bool:
        with suppress(ValueError):
            return text == value or read_json(text) == value
        return False

    inner = structured["result"] if isinstance(structured, dict) and set(structured) == {"result"} else structured
    if isinstance(inner, list) and texts and len(inner) == len(texts) and all(map(says, texts, inner)):
        return True
    return any(says(text, structured) or says(text, inner) for text in texts)


def _block_as_text(block: Any) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"Link to {block.title or block.name}: {block.uri} {block.description or ''}".rstrip()
    if block.type != "resource":
        return f"({block.type} content, which cannot be shown)"
    resource = block.resource
    try:
        text = resource.text if hasattr(resource, "text") else base64.b64decode(resource.blob).decode()
    except ValueError:
        text = f"({resource.mime_type or 'binary'} content, which cannot be shown)"
    return f"{resource.uri}:\n{text}"
