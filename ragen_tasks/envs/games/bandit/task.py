"""Tasks of kind `bandit`."""

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ragen_tasks.baselines.table import LOST, WON, Table
from ragen_tasks.envs.games.bandit.env import Arms, BanditEnv
from ragen_tasks.envs.games.gym import GameSpec
from ragen_tasks.envs.games.task import FIRST_TRAIN_SEED, FIRST_VALIDATION_SEED, VALIDATION_SIZE, TabularTask
from ragen_tasks.episode import Instance, Split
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

    def table(self, env: BanditEnv) -> Table:
        return Table(np.array([[WON, WON], [LOST, LOST], [LOST, WON]], dtype=np.int32), np.eye(2))
