"""Running a user's synchronous environment beside others."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import gymnasium

from ragen_tasks.envs.adapters.randomness import GlobalRandomness
from ragen_tasks.envs.games.environment import GameEnvironment
from ragen_tasks.envs.games.spec import GameSpec
from ragen_tasks.episode import Instance, Opening
from ragen_tasks.errors import InputError
from ragen_tasks.user_code.lanes import Lane
from ragen_tasks.user_code.processes import ending_if_frozen
from ragen_tasks.utils.seeds import rollout_seed
from ragen_tasks.utils.threads import Slots, on_calling_thread

T = TypeVar("T")

#: Held while a game has its state in them, so that games of different tasks take turns too.
_GLOBAL_GENERATORS = Slots(1)


class ThreadedEnvironment(GameEnvironment):
    """Makes, plays and closes its game on one thread of its own, so the game need not be safe for threads.

    Args:
        owns_randomness: Give the game its own state of the global generators. Its task must then run one call at a
            time.
        needs_thread: With False, the game runs on the thread that started the run, where it may use signals.
        on_close: Is told how many seconds the game took in all.
    """

    def __init__(
        self,
        spec: GameSpec,
        make_env: Callable[[], gymnasium.Env],
        instance: Instance,
        rollout: int,
        owns_randomness: bool,
        needs_thread: bool,
        on_close: Callable[[float], None],
    ) -> None:
        super().__init__(spec, make_env, instance, rollout)
        self._randomness = GlobalRandomness(instance["seed"]) if owns_randomness else None
        self._on_close, self._seconds = on_close, 0.0
        self._thread = Lane() if needs_thread else None

    async def reset(self) -> Opening:
        opening = await super().reset()
        if self._randomness and self._rollout:  # all rollouts start alike, and then meet randomness of their own
            self._randomness.seed(rollout_seed(self._instance["seed"], self._rollout))
        return opening

    async def close(self) -> None:
        try:
            await (self._thread.close(self._close) if self._thread else super().close())
        finally:
            self._on_close(self._seconds)

    async def _run(self, call: Callable[[], T]) -> T:
        def timed() -> T:
            started = time.perf_counter()
            with self._randomness.in_place() if self._randomness else nullcontext():
                result = call()
            self._seconds += time.perf_counter() - started
            return result

        try:
            async with _GLOBAL_GENERATORS if self._randomness else Slots(None):
                with ending_if_frozen(self._spec.step_timeout):
                    return await (self._thread.run(timed) if self._thread else on_calling_thread(timed))
        except ValueError as error:
            if "only works in main thread" in str(error):
                raise InputError(
                    f"{self._spec.task}: the environment uses signals, which need the main thread. Set "
                    "`max_open_envs: 1` and `step_timeout: null`."
                ) from error
            raise
