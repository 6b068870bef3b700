"""Tasks of kind `game`: anyone's Gymnasium environment, described by a YAML."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

import gymnasium
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator
from tqdm import tqdm

from ragen_tasks.baselines.estimates import Sampler
from ragen_tasks.envs.adapters.environment import ThreadedEnvironment
from ragen_tasks.envs.adapters.loading import make_env
from ragen_tasks.envs.adapters.randomness import uses_global_randomness
from ragen_tasks.envs.adapters.text import SuccessRule, TextAdapter
from ragen_tasks.envs.games.instances import FIRST_TRAIN_SEED, VALIDATION_SIZE
from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.envs.games.spec import GameSpec
from ragen_tasks.envs.games.task import GameTask
from ragen_tasks.episode import Baseline, Bounds, Instance, Split
from ragen_tasks.errors import InputError, Settings
from ragen_tasks.utils.threads import Worker

MAX_SEEDS = 1_000_000
#: The defaults of `max_open_envs`. Each open environment has a thread, and those that run share the time limit's cores.
OPEN_ENVS, RUNNING_ENVS = 1024, 64
#: An environment whose episodes take longer is not played for a floor.
SLOW_EPISODE_SECONDS = 0.02

logger = logging.getLogger(__name__)


class SeedRange(Settings):
    start: NonNegativeInt
    count: int = Field(ge=1, le=MAX_SEEDS)


class CustomSpec(GameSpec):
    is_built_in = False

    env_id: str
    env: dict[str, Any] = Field(default_factory=dict)
    actions: dict[str, Any] | None = Field(None, min_length=1)  # each word, and what the environment is given for it
    observation: str | None = None
    success: str = "info.success"
    validation_seeds: list[NonNegativeInt] | SeedRange = SeedRange(start=0, count=VALIDATION_SIZE)
    train_seeds: list[NonNegativeInt] | SeedRange = SeedRange(start=FIRST_TRAIN_SEED, count=4096)
    max_open_envs: PositiveInt | None = None

    kind: Literal["game"]
    version: PositiveInt = 2
    rollouts: PositiveInt = 16
    temperature: NonNegativeFloat = 0.5
    max_turns: PositiveInt = 5
    max_actions_per_turn: PositiveInt = 1
    max_tokens: PositiveInt = 400
    max_context_tokens: PositiveInt = 4096

    @classmethod
    def locate_files(cls, keys: dict[str, Any], resolve: Callable[[str | Path], Path]) -> dict[str, Any]:
        file, _, name = str(keys.get("env_id")).rpartition(":")
        return {**keys, "env_id": f"{resolve(file)}:{name}"} if file.endswith(".py") else keys

    @field_validator("actions", mode="before")
    @classmethod
    def _spell_actions(cls, actions: Any) -> Any:
        if not isinstance(actions, list | dict):
            return actions
        if any(word is None or isinstance(word, bool) for word in actions):
            raise ValueError("YAML reads yes, no, on, off and null as something other than words. Put them in quotes")
        words = Words(map(str, actions)).words
        return dict(zip(words, actions.values() if isinstance(actions, dict) else actions, strict=True))

    @field_validator("validation_seeds", "train_seeds", mode="before")
    @classmethod
    def _read_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, dict):  # else a fault is reported once for each form that seeds may take
            return SeedRange.parse(seeds, "a range is {start: N, count: N}")
        if not isinstance(seeds, SeedRange) and not (isinstance(seeds, list) and seeds):
            raise ValueError(f"give a list of seeds, or {{start: N, count: N}}, not {seeds!r}")
        return seeds

    @model_validator(mode="after")
    def _be_playable(self) -> "CustomSpec":
        SuccessRule(self.success)
        train, validation = self.seeds("train"), self.seeds("validation")
        if len(set(validation)) < len(validation) or len(set(train)) < len(train):
            raise ValueError("a seed is listed twice. Raise `rollouts` to play an instance more often")
        if shared := set(train) & set(validation):
            raise ValueError(f"seed {min(shared)} is in both train_seeds and validation_seeds. Keep them apart")
        return self

    def seeds(self, split: Split) -> Sequence[int]:
        seeds = self.train_seeds if split == "train" else self.validation_seeds
        return range(seeds.start, seeds.start + seeds.count) if isinstance(seeds, SeedRange) else seeds

    def open(self) -> "CustomTask":
        return CustomTask(self)


class CustomTask(GameTask[CustomSpec]):
    """An instance is a seed."""

    def __init__(self, spec: CustomSpec) -> None:
        super().__init__(spec)
        with self.make_env() as env:
            words = env.action_space.words if isinstance(env.action_space, Words) else None
        self._sampler = Sampler(self.make_env, words, spec.action_budget) if words else None
        self._episode_seconds: deque[float] = deque(maxlen=256)
        self._uses_global_randomness = uses_global_randomness(self._reset_once, spec.step_timeout)
        if self._uses_global_randomness:
            logger.warning(
                "%s uses the global generator of `random` or NumPy, so its steps run one at a time to stay repeatable. "
                "With `self.np_random` they would run concurrently.",
                spec.task,
            )
        self.max_open_episodes = spec.max_open_envs or OPEN_ENVS
        self.max_running_calls = 1 if self._uses_global_randomness else spec.max_open_envs or RUNNING_ENVS

    def _reset_once(self) -> None:
        with self.make_env() as env:
            env.reset(seed=self.spec.seeds("validation")[0])

    def new_environment(self, instance: Instance, rollout: int) -> ThreadedEnvironment:
        return ThreadedEnvironment(
            self.spec,
            self.make_env,
            instance,
            rollout,
            owns_randomness=self._uses_global_randomness,
            needs_thread=self.spec.step_timeout is not None or self.spec.max_open_envs != 1,
            on_close=self._episode_seconds.append,
        )

    def make_env(self) -> gymnasium.Env:
        spec = self.spec
        settings = {"render_mode": "ansi", **spec.env} if spec.observation == "render" else spec.env
        try:
            env = make_env(spec.env_id, settings)
            try:
                return TextAdapter(env, spec.actions, spec.observation, SuccessRule(spec.success))
            except InputError:
                env.close()
                raise
        except InputError as error:
            raise InputError(f"{spec.task}: {error}") from error

    def instances(self, split: Split) -> list[Instance]:
        return [{"id": str(seed), "seed": seed} for seed in self.spec.seeds(split)]

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        """Asked for after the episodes, which have shown how slow the environment is."""
        if self._sampler is None or self.spec.max_open_envs:
            return super().bounds(instances)
        try:
            return [Bounds(floor) for floor in self._floors(self._sampler, instances)]
        except Exception as error:
            logger.warning("%s has no floor: %s. `ragen-tasks baselines` plays for one.", self.spec.task, error)
            return super().bounds(instances)

    def _floors(self, sampler: Sampler, instances: Sequence[Instance]) -> list[float]:
        if self._episode_seconds and median(self._episode_seconds) > SLOW_EPISODE_SECONDS:
            raise TimeoutError("its environment is slow")
        worker, floors = Worker(), []
        try:
            for instance in tqdm(instances, f"{self.spec.task}: random play", delay=1, leave=False):
                floor = worker.submit(partial(sampler.at_random, instance))
                if not wait([floor], self.spec.step_timeout).done:
                    worker.interrupt()
                    raise TimeoutError(f"random play hung on instance {instance['id']!r}")
                if error := floor.exception():
                    raise RuntimeError(f"random play on instance {instance['id']!r} raised {error!r}")
                floors.append(floor.result())
        finally:
            worker.stop()
        return floors

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        if (sampler := self._sampler) is None:
            return [Baseline("random", {}, "not computed: the task lists no `actions` to choose from")]
        return [
            sampler.random_baseline(instances),
            sampler.blind_baseline(instances),
            sampler.hindsight_baseline(instances),
        ]
