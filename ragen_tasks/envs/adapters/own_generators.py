"""Giving each episode of a library's games its own generators, where the library draws from the global ones.

Swapping the global state would not do: any other thread may draw from it meanwhile. So the names `random` and `np` in
the library's modules are bound to stand-ins, which outside an episode are the real modules.
"""

import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_in_use: ContextVar[dict[int, Any] | None] = ContextVar("generators_in_use", default=None)


class OwnGenerators:
    """What one episode draws from. They give the numbers that the global ones would after the same seed."""

    def __init__(self, seed: int) -> None:
        self._by_module = {id(random): random.Random(seed), id(np.random): np.random.RandomState(seed % 2**32)}

    def call(self, function: Callable[[], T]) -> T:
        """Run `function`, and serve what it draws in the redirected modules."""
        token = _in_use.set(self._by_module)
        try:
            return function()
        finally:
            _in_use.reset(token)


class _StandIn:
    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        generator = (_in_use.get() or {}).get(id(self._module))
        if generator is not None and hasattr(generator, name):
            return getattr(generator, name)
        found = getattr(self._module, name)
        return _StandIn(found) if found is np.random else found


def redirect(*packages: str) -> None:
    """Make the loaded modules of these packages draw from the `OwnGenerators` that are in use."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in packages:
            for name, value in list(vars(module).items()):
                if value is random or value is np or value is np.random:
                    setattr(module, name, _StandIn(value))
