"""Registers our tasks at the moment that lm-eval's task manager is imported.

lm-eval 0.4.13 loads no entry points, so the wheel installs this file as a top-level module, with a .pth file that
calls `install` at every start of Python. It must therefore import nothing but `sys` until it is needed.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_WATCHED = "lm_eval.tasks.manager"


class _Watcher:
    """Stands in as the watched module's finder and loader for one import."""

    loader: Any

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            self.loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        module.__loader__ = module.__spec__.loader = self.loader  # type: ignore[union-attr]
        self.loader.exec_module(module)
        try:
            from ragen_tasks.harness import register

            register()
        except Exception as error:  # lm-eval's own tasks must go on working
            print(f"ragen-agent-eval could not add its tasks to lm-eval: {error!r}", file=sys.stderr)


def install() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())
