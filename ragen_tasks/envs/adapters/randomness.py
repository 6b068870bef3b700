"""Repeatable episodes of an environment that draws from the global generators of `random` and NumPy."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ragen_tasks.user_code.lanes import try_once


class GlobalRandomness:
    """One episode's own state of the global generators."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Start both anew."""
        self._state = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Be the global state for a while. Only one may be so at a time."""
        outer = _global_state()
        _set_global_state(self._state)
        try:
            yield
        finally:
            self._state = _global_state()
            _set_global_state(outer)


def uses_global_randomness(call: Callable[[], object], timeout: float | None) -> bool:
    """Whether `call` seeds a global generator or draws from one, before it returns, raises or runs out of time."""
    with GlobalRandomness(seed=2**31 - 1).in_place():
        before = pickle.dumps(_global_state())
        with suppress(Exception):
            try_once(call, timeout)
        return pickle.dumps(_global_state()) != before


def _global_state() -> Any:
    return random.getstate(), np.random.get_state()


def _set_global_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
