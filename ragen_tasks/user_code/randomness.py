"""Repeatable episodes of code that draws from the global generators of `random` and NumPy."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_in_use: ContextVar[dict[Any, Any] | None] = ContextVar("generators_in_use", default=None)


class OwnRandomness:
    """One episode's generators. They give the numbers that the global ones would after the same seed.

    They serve the packages that were passed to `redirect`, whatever other threads draw meanwhile. With `is_global`,
    their state goes into the global generators instead. That reaches any code, but only one call may run at a time.
    """

    def __init__(self, seed: int, is_global: bool = False) -> None:
        self.is_global = is_global
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Start both anew."""
        self._python, self._numpy = random.Random(seed), np.random.RandomState(seed % 2**32)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Serve what is drawn within this."""
        token = _in_use.set(None if self.is_global else {random: self._python, np.random: self._numpy})
        self._swap_if_global()
        try:
            yield
        finally:
            self._swap_if_global()
            _in_use.reset(token)

    def _swap_if_global(self) -> None:
        if self.is_global:
            python_state, numpy_state = random.getstate(), np.random.get_state()
            random.setstate(self._python.getstate())
            np.random.set_state(self._numpy.get_state())
            self._python.setstate(python_state)
            self._numpy.set_state(numpy_state)


def seed_globally(seed: int) -> None:
    """Give the global generators the state that `OwnRandomness(seed)` starts in. It is quicker than making one."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def global_state() -> bytes:
    """It changes whenever a global generator is seeded or drawn from."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def redirect(*packages: str) -> None:
    """Bind `random` and `np` in these packages' loaded modules to stand-ins. Outside an episode, nothing changes."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in packages:
            for name, value in list(vars(module).items()):
                if value is random or value is np or value is np.random:
                    setattr(module, name, _StandIn(value))


class _StandIn:
    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        generator = (_in_use.get() or {}).get(self._module)
        if generator is not None and hasattr(generator, name):
            return getattr(generator, name)
        found = getattr(self._module, name)
        return _StandIn(found) if found is np.random else found
