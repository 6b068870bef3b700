"""Python functions and classes as tools."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from ragen_tasks.episode.instances import users_copy
from ragen_tasks.episode.tool import Tool, ToolResult, ToolSource, timed_out
from ragen_tasks.episode.tools.signatures import Signature
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.settings.spec import TaskSpec
from ragen_tasks.user_code.lanes import GRACE_SECONDS, Lane, TookTooLong
from ragen_tasks.user_code.loading import load_object
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.user_code.shared_state import must_run_alone
from ragen_tasks.utils.secrets import hide

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


class PythonTools:
    """A function, or a class whose public methods are tools. `close` is not one: it is called at the episode's end.

    Args:
        reference: `file.py:name` or `module:name`.
        settings: The task's.
    """

    def __init__(self, reference: str, settings: TaskSpec) -> None:
        self.target, self.settings = load_object(reference, "tools"), settings
        name = reference.rpartition(":")[2]
        if isinstance(self.target, type):
            self.takes_instance = _takes_instance(self.target, reference)
            self.signatures = _methods(self.target, reference)
        elif inspect.isroutine(inspect.unwrap(self.target)):
            self.signatures = {name: Signature(self.target, name)}
        else:
            raise InputError(f"tools: {reference} must be a function or a class, not a {type(self.target).__name__}.")
        at_home = settings.max_open_envs == 1 or must_run_alone(self.target)
        self.runner = Runner(f"the tool {name}", settings.tool_timeout, at_home=at_home)

    def for_episode(self, instance: Mapping[str, Any]) -> ToolSource:
        """A class gets a new object."""
        return _Source(self, instance)


class _Source(ToolSource):
    def __init__(self, tools: PythonTools, instance: Mapping[str, Any]) -> None:
        self._tools, self._instance = tools, instance
        self._lane = Lane() if isinstance(tools.target, type) else None
        self._setup_timeout = tools.settings.code_timeout
        self._object: Any = None

    async def open(self) -> list[Tool]:
        tools = self._tools
        if isinstance(tools.target, type):
            arguments = {"instance": users_copy(self._instance)} if tools.takes_instance else {}
            self._object = await self._run(partial(tools.target, **arguments), timeout=self._setup_timeout)
        return [signature.tool for signature in tools.signatures.values()]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        tools = self._tools
        function = tools.target if self._object is None else getattr(self._object, name)
        try:
            values = tools.signatures[name].validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            return ToolResult(f"Error in the arguments of {name}. {'. '.join(problems)}.", is_refused=True)
        try:
            return ToolResult(_as_text(await self._run(partial(function, **values), arguments)))
        except TookTooLong:
            return timed_out(name, tools.settings.tool_timeout)
        except ServerError:
            raise
        except Exception as error:
            return ToolResult(hide(f"Error: {type(error).__name__}: {error}"), is_error=True, error=error)

    async def close(self) -> None:
        if self._lane is None:
            return
        try:
            if hasattr(self._object, "close"):
                # If its thread is stuck, what `close` frees may be what that waits for, so another thread runs it.
                lane = self._lane if await self._lane.is_free(GRACE_SECONDS) else None
                await self._tools.runner.call(self._object.close, lane, self._setup_timeout)
        finally:
            self._lane.stop()

    async def _run(self, function: Callable[[], Any], arguments: object = None, timeout: float | None = None) -> Any:
        runner = self._tools.runner
        return await runner.patiently(partial(runner.call, function, self._lane, timeout), arguments)


def _takes_instance(tool_class: type, reference: str) -> bool:
    signature = inspect.signature(tool_class)
    takes_instance = "instance" in signature.parameters
    try:
        signature.bind(**({"instance": None} if takes_instance else {}))
    except TypeError:
        raise InputError(f"tools: the constructor of {reference} may need `instance`, and nothing else.") from None
    return takes_instance


def _methods(tool_class: type, reference: str) -> dict[str, Signature]:
    signatures = {}
    for name, method in inspect.getmembers(tool_class, inspect.isroutine):
        if not name.startswith("_") and name != "close":
            takes_self = inspect.isfunction(inspect.getattr_static(tool_class, name))
            signatures[name] = Signature(method, name, takes_self)
    if not signatures:
        raise InputError(f"tools: {reference} has no public method. Each would be a tool.")
    return signatures


def _as_text(value: Any) -> str:
    value = _without_bytes(_ANYTHING.dump_python(value, by_alias=True))
    if value is None or isinstance(value, str):
        return value or ""
    return to_json(value, fallback=str).decode()


def _without_bytes(value: Any) -> Any:
    """Bytes are shown as the text that they hold. A model could read no others."""
    if isinstance(value, dict):
        return {_without_bytes(key): _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(map(_without_bytes, value))
    if not isinstance(value, bytes | bytearray):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return f"({len(value):,} bytes, which are not text)"
