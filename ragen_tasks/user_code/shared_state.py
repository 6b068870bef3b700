"""Whether calls of users' code may overlap, judging by its source. Libraries that it calls are not read."""

import ast
import inspect
import logging
import re
import sys
import textwrap
from collections.abc import Iterator
from datetime import date, timedelta
from enum import Enum
from functools import cache
from numbers import Number
from pathlib import PurePath
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)

#: A file sets this to True or False to settle the matter.
FLAG = "THREAD_SAFE"

#: These change the whole process, or write to a file that another call may use.
_SHARED = {
    *("redirect_stdout", "redirect_stderr", "chdir", "putenv", "signal", "patch", "pyplot", "plt", "exec"),
    *("write_text", "write_bytes", "to_csv", "savefig"),
}
#: Calculators use these, and a computation can be interrupted only on the main thread.
_COMPUTING = {"eval", "pow", "factorial", "ast", "sympy", "sympify", "math_verify"}
_MUTATING = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "discard", "clear", "sort"}
_DATA = (str, bytes, Number, type(None), tuple, list, dict, set, frozenset, range, Enum, PurePath, date, timedelta)
#: The packages whose objects may be shared.
_SHAREABLE = ("re", "logging", "typing", "types", "functools", "numpy", "gymnasium", "httpx", "requests", "openai")


def must_run_alone(code: Any, only_if_it_changes_state: bool = False) -> bool:
    """Whether a function's or a class's calls must run one at a time. The user is told why.

    Args:
        code: It is read with all that it uses of the same folder.
        only_if_it_changes_state: Pass over what may be harmless: objects that it uses, and long computations.
    """
    if (is_safe := getattr(_module_of(code), FLAG, None)) is not None:
        return not is_safe
    if inspect.iscoroutinefunction(code):
        return False
    sign = next((sign for sign, changes in _signs(code, []) if changes or not only_if_it_changes_state), None)
    if sign:
        _tell_once(getattr(code, "__name__", type(code).__name__), sign)
    return sign is not None


@cache
def _tell_once(name: str, sign: str) -> None:
    advice = f"If its calls may overlap, put `{FLAG} = True` into its file."
    logger.warning("%s runs one call at a time, since it %s. %s", name, sign, advice)


def _signs(code: Any, seen: list[Any]) -> Iterator[tuple[str, bool]]:
    """Each in words, and whether it is a change of shared state."""
    seen.append(code)
    module = _module_of(code)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        yield "has no source to read", False
        return
    nodes = list(ast.walk(tree))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    shared = {name: value for name, value in getattr(module, "__dict__", {}).items() if name not in own}
    for node in nodes:
        name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
        if name in _SHARED | _COMPUTING and name not in own:
            yield f"uses {name}", name in _SHARED
        elif changed := _changed_by(node, shared) or _changed_in_class(node, code):
            yield f"changes {changed}", True
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and not isinstance(node.right, ast.Constant):
            yield "computes a power", False
        for value in _referred_to(node, shared):
            if _is_beside(value, module) and (inspect.isfunction(value) or inspect.isclass(value)):
                yield from () if value in seen else _signs(value, seen)
            elif not _may_be_shared(value):
                yield f"uses the object {name}", False


def _changed_by(node: ast.AST, shared: dict[str, Any]) -> str | None:
    if isinstance(node, ast.Global):
        return node.names[0]
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return root if (root := _root(node)) in shared else None
    if not isinstance(node, ast.Call):
        return None
    called, root = ast.unparse(node.func), _root(node.func)
    if called.rpartition(".")[2] == "open":
        modes = [*node.args, *(keyword.value for keyword in node.keywords)]
        return "a file" if any(re.fullmatch(r"'[wx][bt+]*'", ast.unparse(mode)) for mode in modes) else None
    if root in shared and called.endswith(("random.seed", "manual_seed", "environ.update")):
        return called.rpartition(".")[0]
    is_data = isinstance(shared.get(root), (*_DATA, type))
    return root if is_data and called.rpartition(".")[2] in _MUTATING else None


def _changed_in_class(node: ast.AST, code: Any) -> str | None:
    """A list or dict in a class's body belongs to all its objects."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATING:
        target = node.func.value
    elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        target = node.value
    else:
        return None
    name = ast.unparse(target).removeprefix("self.")
    return name if inspect.isclass(code) and isinstance(vars(code).get(name), list | dict | set) else None


def _root(node: ast.AST) -> str:
    """The `a` of `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _referred_to(node: ast.AST, shared: dict[str, Any]) -> Iterator[Any]:
    if isinstance(node, ast.Name) and node.id in shared:
        yield shared[node.id]
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        helper = shared.get(node.value.id)
        if isinstance(helper, ModuleType) and _folder(helper) == PurePath(shared.get("__file__", "")).parent:
            yield vars(helper).get(node.attr)


def _is_beside(value: Any, module: ModuleType | None) -> bool:
    other = _module_of(value)
    return other is module or (_folder(other) is not None and _folder(other) == _folder(module))


def _module_of(code: Any) -> ModuleType | None:
    return sys.modules.get(getattr(code, "__module__", None) or "")


def _folder(module: ModuleType | None) -> PurePath | None:
    return PurePath(file).parent if (file := getattr(module, "__file__", None)) else None


def _may_be_shared(value: Any) -> bool:
    is_code = inspect.isroutine(value) or isinstance(value, type | ModuleType)
    return is_code or isinstance(value, _DATA) or type(value).__module__.partition(".")[0] in _SHAREABLE
