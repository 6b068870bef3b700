"""Python functions and classes as tools."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from ragen_tasks.episode.instances import users_copy
from ragen_tasks.episode.tool import Tool
from ragen_tasks.episode.toolbox.base import ToolResult, ToolSource, timed_out
from ragen_tasks.episode.toolbox.signatures import Signature
from ragen_tasks.errors import InputError, ServerError
from ragen_tasks.utils.importing import load_object
from ragen_tasks.utils.threads import Caller, TookTooLong


class PythonTools:
    """A function, or a class whose public methods are tools. `close` is not one: it is called at the episode's end.

    Args:
        reference: `file.py:name` or `module:name`.
        timeout: For each call, in seconds.
    """

    def __init__(self, reference: str, timeout: float) -> None:
        self.target, self.timeout = load_object(reference, "tools"), timeout
        name = reference.rpartition(":")[2]
        if isinstance(self.target, type):
            self.takes_instance = _takes_instance(self.target, reference)
            self.signatures = _methods(self.target, reference)
        elif inspect.isroutine(inspect.unwrap(self.target)):
            self.signatures = {name: Signature(self.target, name)}
        else:
            raise InputError(f"tools: {reference} must be a function or a class, not a {type(self.target).__name__}.")

    def for_episode(self, instance: Mapping[str, Any]) -> ToolSource:
        """A class gets a new object."""
        return _Source(self, instance)


class _Source(ToolSource):
    def __init__(self, tools: PythonTools, instance: Mapping[str, Any]) -> None:
        self._tools, self._instance, self._caller = tools, instance, Caller()
        self._object: Any = None

    async def open(self) -> list[Tool]:
        tools = self._tools
        if isinstance(tools.target, type):
            arguments = {"instance": users_copy(self._instance)} if tools.takes_instance else {}
            self._object = await self._caller.call(partial(tools.target, **arguments))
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
            return ToolResult(_as_text(await self._caller.call(partial(function, **values), tools.timeout)))
        except TookTooLong:
            return timed_out(name, tools.timeout)
        except ServerError:
            raise
        except Exception as error:
            return ToolResult(f"Error: {type(error).__name__}: {error}", is_error=True)

    async def close(self) -> None:
        try:
            if hasattr(self._object, "close"):
                await self._caller.call(self._object.close)
        finally:
            self._caller.stop()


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
    if value is None or isinstance(value, str):
        return value or ""
    return to_json(value, fallback=str, bytes_mode="base64").decode()
