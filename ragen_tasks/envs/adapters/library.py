"""Playing the games of a Python library that is not ours."""

import ast
import importlib
import importlib.metadata
import inspect
import logging
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

from pydantic import field_validator

from ragen_tasks.envs.adapters.native import Intro, Move, NativeEnvironment, NativeSpec, NativeTask
from ragen_tasks.episode import Instance
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.user_code.lanes import TookTooLong
from ragen_tasks.user_code.randomness import OwnRandomness, redirect

logger = logging.getLogger(__name__)


class LibrarySpec(NativeSpec):
    """`env_id` is one of the library's, and `env` holds arguments for its game."""

    @classmethod
    @abstractmethod
    def refusal(cls, env_id: str) -> str | None:
        """Why a registered id is not played, if it is not."""

    @field_validator("env_id")
    @classmethod
    def _be_allowed(cls, env_id: str) -> str:
        if reason := cls.refusal(env_id):
            raise ValueError(reason)
        return env_id


S = TypeVar("S", bound=LibrarySpec)


class LibraryGame(ABC):
    """One game, with blocking calls."""

    #: How many moves it allows, from the reset on. None if it does not say.
    max_turns: int | None = None

    def __init__(self, spec: LibrarySpec) -> None:
        self._spec = spec

    @abstractmethod
    def reset(self, seed: int) -> Intro:
        """Make the library's environment, and deal."""

    @abstractmethod
    def step(self, text: str) -> Move:
        """Give it a reply."""

    def close(self) -> None:  # noqa: B027 (neither library has anything to free)
        pass


class LibraryTask(NativeTask[S]):
    """Opening it loads the library, and refuses a game that cannot be played safely."""

    #: The library's names in Python and on PyPI.
    package: ClassVar[str]
    distribution: ClassVar[str]
    game: ClassVar[type[LibraryGame]]
    #: How many moves past their own `max_turns` its games may take to end.
    extra_moves: ClassVar[int] = 0

    max_running_calls = 8  # they share one interpreter

    def __init__(self, spec: S) -> None:
        super().__init__(spec)
        with self._naming_the_task():
            self._vet(game_class := self._game_class(self._registry()))
            self._fit_the_games_limit(game_class)

    def new_environment(self, instance: Instance, rollout: int) -> NativeEnvironment:
        randomness = OwnRandomness(instance["seed"])
        return NativeEnvironment(self.spec, partial(self.game, self.spec), instance, rollout, randomness)

    def resources(self) -> dict[str, Any]:
        return {self.distribution: importlib.metadata.version(self.distribution)}

    def _registry(self) -> Mapping[str, Any]:
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        try:
            return importlib.import_module(f"{self.package}.envs.registration").ENV_REGISTRY
        except ModuleNotFoundError as error:
            raise InputError(
                f"`kind: {self.spec.kind}` needs {error.name}. Run: pip install {self.distribution}"
            ) from None
        finally:  # importing GEM configures the root logger
            root.handlers[:] = handlers
            root.setLevel(level)

    def _game_class(self, registry: Mapping[str, Any]) -> type:
        env_id = self.spec.env_id
        if env_id not in registry:
            ids = [name for name in registry if not self.spec.refusal(name)]
            raise InputError(f"env_id: {self.distribution} has no game {env_id!r}. {suggest(env_id, ids)}")
        entry_point = registry[env_id].entry_point
        try:
            return pkgutil.resolve_name(entry_point) if isinstance(entry_point, str) else entry_point
        except Exception as error:
            raise InputError(f"env_id: {self.distribution} cannot load {env_id}: {error!r}") from error

    def _vet(self, game_class: type) -> None:
        """Refuse what cannot work, and take over the game's randomness."""
        if runs_code := {"eval", "exec"} & names_called(game_class):
            raise InputError(f"env_id: {self.spec.env_id} calls `{min(runs_code)}`, so it could run a reply as code.")
        # By name alone, since GEM's games take any other argument and ignore it.
        parameters = inspect.signature(game_class).parameters.values()
        known = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        for key in self.spec.env:
            if key not in known:
                raise InputError(f"env: unknown key {key!r}. {suggest(key, known)}")
        redirect(self.package, game_class.__module__.partition(".")[0])
        if game_class.__module__.startswith(f"{self.package}."):  # some games print at every reset or step
            vars(sys.modules[game_class.__module__])["print"] = _log_quietly

    def _fit_the_games_limit(self, game_class: type) -> None:
        """A game gives its final reward only if it ends by its own limit on moves, so that is lowered to the task's."""
        spec, own = self.spec, self._try_a_reset()
        if own > spec.max_turns and "max_turns" in inspect.signature(game_class).parameters:
            self.spec = spec.model_copy(update={"env": {**spec.env, "max_turns": spec.max_turns - self.extra_moves}})
            own = self._try_a_reset()
        if own > spec.max_turns:
            raise InputError(
                f"{spec.env_id} allows {own} moves, and max_turns is {spec.max_turns}, so an episode could end before "
                "the game's final reward. Raise max_turns."
            )

    def _try_a_reset(self) -> int:
        """How many moves the game allows. 0 if it does not say."""
        spec, game = self.spec, self.game(self.spec)
        seed = spec.seeds("validation")[0]
        try:
            self._trial(OwnRandomness(seed).in_use()(partial(game.reset, seed)))
        except TookTooLong as error:
            raise InputError(f"the reset of {spec.env_id} {error}. Check `env` and `step_timeout`.") from None
        except Exception as error:
            raise InputError(f"{spec.env_id} does not start for one player with env {spec.env}: {error!r}") from error
        return game.max_turns + self.extra_moves if game.max_turns else 0


def _log_quietly(*values: object, **_: object) -> None:
    logger.debug(" ".join(map(str, values)))


def names_called(game_class: type) -> set[str]:
    """The functions that the game's module calls, as it writes them: `eval`, `self.state.step`."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[game_class.__module__]))
    except (OSError, TypeError):  # a user's own, registered in a notebook
        return set()
    return {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
