"""Tasks of kind `bandit`."""

import re
from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ragen_tasks.baselines.table import LOST, WON, Table
from ragen_tasks.envs.games.bandit.env import Arms, BanditEnv
from ragen_tasks.envs.games.gym import GameSpec, GymEnvironment
from ragen_tasks.envs.games.task import FIRST_TRAIN_SEED, FIRST_VALIDATION_SEED, VALIDATION_SIZE, TabularTask
from ragen_tasks.episode import Instance, Split, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, key


class BanditSpec(GameSpec):
    about = "Success is pulling the arm with the higher expected reward."
    loss_label = "Wrong arm"

    env: Arms
    generator: Arms | None = key("The names in training, if not those under `env`", Trait.UNRANKED, default=None)
    first_seed: NonNegativeInt = key("Of the validation instances", default=FIRST_VALIDATION_SEED)
    train_size: PositiveInt = key("How many training instances there are", Trait.UNRANKED, default=4096)

    def open(self) -> "BanditTask":
        return BanditTask(self)


class BanditTask(TabularTask[BanditSpec]):
    def __init__(self, spec: BanditSpec) -> None:
        super().__init__(spec)
        self.actions = (spec.env.low_arm, spec.env.high_arm)

    def make_env(self) -> BanditEnv:
        return BanditEnv(*self.actions)

    def instances(self, split: Split) -> list[Instance]:
        spec = self.spec
        arms, seeds = spec.env, range(spec.first_seed, spec.first_seed + VALIDATION_SIZE)
        if split == "train":
            first = max(FIRST_TRAIN_SEED, seeds.stop)
            arms, seeds = spec.generator or arms, range(first, first + spec.train_size)
        return [{"id": str(seed), "seed": seed, **arms.instance(np.random.default_rng(seed))} for seed in seeds]

    def plan(self, game: GymEnvironment, instance: Instance) -> list[str]:
        return [instance["high_arm"]]  # in training, the arms may have other names than `actions`

    def check_examples(self, examples: Sequence[Transcript]) -> None:
        """All instances have the same two names, so an example with either would show the answer."""
        names = re.compile(rf"\b({'|'.join(map(re.escape, self.actions))})\b")
        if any(names.search(own.prompt) for own in examples):
            raise InputError(
                f"{self.spec.task}: an example may not name an arm of the test. Give examples with other names, as "
                "the teacher's have under `generator: {low_arm: Teacher, high_arm: Engineer}`."
            )

    def table(self, env: BanditEnv) -> Table:
        return Table(np.array([[WON, WON], [LOST, LOST], [LOST, WON]], dtype=np.int32), np.eye(2))
