"""What the tasks of all games share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from random import Random
from typing import TypeVar

import gymnasium

from ragen_tasks.envs.games.environment import GameEnvironment
from ragen_tasks.envs.games.spec import GameSpec
from ragen_tasks.envs.games.teacher import teach_game
from ragen_tasks.episode import Episode, Format, Instance, Task, Tool
from ragen_tasks.episode.parts import format_class
from ragen_tasks.errors import InputError

S = TypeVar("S", bound=GameSpec)


class GameTask(Task[S]):
    """Instances, each with a `seed`, and the Gymnasium environment that plays them."""

    @abstractmethod
    def make_env(self) -> gymnasium.Env:
        """A game for one episode. Its `reset` gets the instance as `options["instance"]`."""

    def plan(self, game: GameEnvironment, instance: Instance) -> list[str]:
        """What a player who knows the rules would do from here on. Nothing, if the game can no longer be won."""
        hint = " With --mistakes 1, random moves teach the form of a reply." if game.words else ""
        raise InputError(f"{self.spec.task} has no teacher: only the built-in games have solvers.{hint}")

    def new_environment(self, instance: Instance, rollout: int) -> GameEnvironment:
        return GameEnvironment(self.spec, self.make_env, instance, rollout)

    def new_format(self, tools: Sequence[Tool]) -> Format:
        return format_class(self.spec)(tools, self.spec.think, escape_every_tag=self.spec.is_built_in)

    def teacher(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> Iterator[str]:
        return teach_game(episode, lambda game: self.plan(game, instance), rng, mistakes)
