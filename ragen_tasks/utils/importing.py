"""Loading users' code that a setting names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any, TypeVar

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.utils.seeds import derive_seed

T = TypeVar("T")

_importing = RLock()  # a file is run once, whichever threads ask for it


def load_object(reference: str, key: str) -> Any:
    """What `reference` names. `key` is the setting that holds it, for messages."""
    where, _, name = reference.rpartition(":")
    if not (where and name):
        raise InputError(f"{key}: {reference!r} must have the form file.py:name or module:name.")
    module = import_module(where, key)
    if not hasattr(module, name):
        own = [found for found, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{key}: {where} has no {name!r}. {suggest(name, own)}")
    return getattr(module, name)


def load_function(reference: str, key: str, *parameters: str) -> Callable[..., Any]:
    """The function that `reference` names, which must take these parameters by position."""
    function = load_object(reference, key)
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        name = reference.rpartition(":")[2]
        raise InputError(f"{key}: {reference} must be a function {name}({', '.join(parameters)}).") from None
    return function


def class_named(name: str, key: str, built_in: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """One of the `built_in` classes, or the user's subclass of `base` that `name` refers to."""
    if name in built_in:
        return built_in[name]
    if ":" not in name:
        raise InputError(f"{key}: there is no {key} {name!r}. {suggest(name, built_in)}")
    found = load_object(name, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}: {name} must be a subclass of {base.__name__}, from ragen_tasks.episode.")
    return found


def import_module(where: str, key: str) -> ModuleType:
    """The module of an import path or a .py file. A file can import those beside it."""
    try:
        with _importing:
            if where.endswith(".py"):
                return _run_file(where, Path(where).stat().st_mtime_ns)
            return importlib.import_module(where)
    except FileNotFoundError as error:
        if error.filename != where:
            raise
        raise InputError(f"{key}: there is no file {where}. Its path is relative to the YAML.") from None
    except ModuleNotFoundError as error:
        fix = "Install it." if where.endswith(".py") else "Install it, or give a file, as in my_file.py:name."
        raise InputError(f"{key}: {error}. {fix}") from error
    except SyntaxError as error:
        raise InputError(f"{key}: {error.filename}, line {error.lineno}: {error.msg}.") from error


def with_absolute_path(reference: Any, resolve: Callable[[str], Path]) -> Any:
    """`file.py:name` with its file resolved. Any other value stays as it is."""
    file = file_of(reference)
    return reference if file is None else f"{resolve(file)}:{reference.rpartition(':')[2]}"


def file_of(reference: Any) -> str | None:
    """The file in `file.py:name`. None for any other value."""
    file = reference.rpartition(":")[0] if isinstance(reference, str) else ""
    return file if file.endswith(".py") else None


@cache
def _run_file(file: str, modified: int) -> ModuleType:
    """An edited file is run again, as in a notebook that opens its task anew."""
    spec = importlib.util.spec_from_file_location(f"_ragen_user_{derive_seed(file)}", file)
    assert spec  # a .py file always has one
    if (folder := str(Path(file).parent)) not in sys.path:
        sys.path.append(folder)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not by the loader, whose cached bytecode misses an edit that keeps the size and falls in the same second.
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
