"""Loading users' code that a setting names as `file.py:name` or `module:name`."""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.user_code.lanes import at_home
from ragen_tasks.utils.seeds import derive_seed

T = TypeVar("T")

#: Each helper that a file has imported from beside it, by its name: its path, and when that was last changed.
_helpers: dict[str, tuple[Path, int]] = {}
#: The names of those that are imported only as a function runs.
_imported_late: set[str] = set()

_Version = tuple[str, tuple[int, ...]]  # a file, and when it and its helpers were last changed
_modules: dict[_Version, ModuleType] = {}


def load_object(reference: str, key: str) -> Any:
    """What `reference` names. `key` is the setting that holds it, for messages."""
    where, _, name = reference.rpartition(":")
    if not (where and name):
        raise InputError(f"{key}: {reference!r} must have the form file.py:name or module:name.")
    module = import_module(where, key)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        own = [found for found, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{key}: {where} has no {name!r}. {suggest(name, own)}") from None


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
        if not where.endswith(".py"):
            return (
                importlib.import_module(where)
                if where in sys.modules
                else at_home(partial(importlib.import_module, where))
            )
        version = where, tuple(path.stat().st_mtime_ns for path in code_files(Path(where)))
        return _modules.get(version) or at_home(partial(_run_once, version))
    except FileNotFoundError as error:
        if str(error.filename) != str(Path(where)):
            raise
        raise InputError(f"{key}: there is no file {where}. Its path is relative to the YAML.") from None
    except ModuleNotFoundError as error:
        fix = "Install it." if where.endswith(".py") else "Install it, or give a file, as in my_file.py:name."
        raise InputError(f"{key}: {error}. {fix}") from error
    except SyntaxError as error:
        raise InputError(f"{key}: {error.filename}, line {error.lineno}: {error.msg}.") from error


def code_files(file: Path) -> list[Path]:
    """A file, and then all that it imports from its folder, directly or not."""
    files = [file]
    for own in files:  # which grows meanwhile
        for name, _ in _imports(own):
            helper = _helper(file.parent, name)
            inner = sorted(helper.rglob("*.py")) if helper and helper.is_dir() else filter(None, [helper])
            files += [path for path in inner if path not in files]
    return files


def _imports(file: Path) -> list[tuple[str, bool]]:
    """The top-level name of each absolute import, and whether it stands in a function."""
    return _cached_imports(file.read_bytes(), str(file))


@cache
def _cached_imports(source: bytes, file: str) -> list[tuple[str, bool]]:
    tree, found = ast.parse(source, file), []
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    late = {inner for function in functions for inner in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(alias.name.partition(".")[0], node in late) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.append((node.module.partition(".")[0], node in late))
    return found


def _helper(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{name}.py", folder / name)
    return next((path for path in paths if (path.is_file() if path.suffix else any(path.glob("*.py")))), None)


def _make_helpers_its_own(file: Path) -> None:
    """Python knows one module of each name, and the folders of two tasks may each have a helper.py."""
    folder = file.parent
    for name, is_late in (found for own in code_files(file) for found in _imports(own)):
        if (helper := _helper(folder, name)) is None:
            continue
        stamp = helper, max(path.stat().st_mtime_ns for path in (helper, *helper.rglob("*.py")))
        if (earlier := _helpers.setdefault(name, stamp)) != stamp:
            if earlier[0] != helper and name in _imported_late:
                raise InputError(
                    f"{earlier[0]} and {helper} have one name, and the first is imported inside a function, which "
                    "would get the second. Rename one, or import it at the top of the file."
                )
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                if Path(getattr(sys.modules[loaded], "__file__", None) or earlier[0]).is_relative_to(earlier[0]):
                    del sys.modules[loaded]
            others = [entry for entry in sys.path if entry == str(earlier[0].parent)]
            sys.path[:] = [entry for entry in sys.path if entry not in others] + [str(folder), *others[:1]]
            _helpers[name] = stamp
        if is_late:
            _imported_late.add(name)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _run_once(version: _Version) -> ModuleType:
    if version not in _modules:
        _modules[version] = _run_file(version[0])
    return _modules[version]


def _run_file(file: str) -> ModuleType:
    """An edited file is run again, as in a notebook that opens its task anew."""
    spec = importlib.util.spec_from_file_location(f"_ragen_user_{derive_seed(file)}", file)
    assert spec  # a .py file always has one
    _make_helpers_its_own(Path(file))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not by the loader, whose cached bytecode misses an edit that keeps the size and falls in the same second.
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
