"""The life of one episode's game, whoever wrote it."""

import inspect
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ragen_tasks.episode import Environment, Instance, Opening
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from ragen_tasks.user_code.lanes import Lane
from ragen_tasks.user_code.processes import ending_if_frozen
from ragen_tasks.user_code.randomness import OwnRandomness
from ragen_tasks.utils.seeds import rollout_seed
from ragen_tasks.utils.threads import Slots, on_calling_thread

S = TypeVar("S", bound=TaskSpec)

MOVE = "answer"  # the name of a game's one tool

#: Held while a game has its state in them, so that games of different tasks take turns too.
_GLOBAL_GENERATORS = Slots(1)


class GameEnvironment(Environment, Generic[S]):
    """Makes, calls and closes a game. A subclass says how the game is shown, and how replies reach it.

    Args:
        randomness: For a game of users' blocking code, which also gets a thread of its own, and so need not be safe
            for threads. Without it, the game runs on the event loop, and its methods may be coroutines.
        on_close: Is told how many seconds such a game took in all.
    """

    def __init__(
        self,
        spec: S,
        make_env: Callable[[], Any],
        instance: Instance,
        rollout: int,
        randomness: OwnRandomness | None = None,
        on_close: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self._spec, self._make_env, self._instance, self._rollout = spec, make_env, instance, rollout
        self._randomness, self._on_close, self._seconds = randomness, on_close, 0.0
        # With no time limit and no other game beside it, it runs on the thread that started the run, and has signals.
        self._thread = Lane() if randomness and (spec.step_timeout or spec.max_open_envs != 1) else None
        #: The game, from the reset on.
        self.env: Any = None

    @abstractmethod
    def _reset(self) -> Any:
        """Call the game's own `reset`."""

    @abstractmethod
    def _opening(self, first: Any) -> Opening:
        """From what that gave."""

    async def reset(self) -> Opening:
        first = await self._run(self._start)
        if self._randomness and self._rollout:  # all rollouts start alike, and then meet randomness of their own
            self._randomness.seed(rollout_seed(self._instance["seed"], self._rollout))
        return self._opening(first)

    async def close(self) -> None:
        try:
            await (self._thread.close(self._close) if self._thread else self._run(self._close))
        finally:
            self._on_close(self._seconds)

    def _start(self) -> Any:
        self.env = self._make_env()
        return self._reset()

    def _close(self) -> Any:
        return None if self.env is None else self.env.close()

    async def _run(self, call: Callable[[], Any]) -> Any:
        """All calls of the game go through here."""
        if (randomness := self._randomness) is None:
            return await result if inspect.isawaitable(result := call()) else result

        def isolated() -> Any:
            started = time.perf_counter()
            with randomness.in_use():
                result = call()
            self._seconds += time.perf_counter() - started
            return result

        try:
            async with _GLOBAL_GENERATORS if randomness.is_global else Slots(None):
                with ending_if_frozen(self._spec.step_timeout):
                    return await (self._thread.run if self._thread else on_calling_thread)(isolated)
        except ValueError as error:
            if "only works in main thread" in str(error):
                raise InputError(
                    f"{self._spec.task}: the environment uses signals, which need the main thread. Set "
                    "`max_open_envs: 1` and `step_timeout: null`."
                ) from error
            raise
