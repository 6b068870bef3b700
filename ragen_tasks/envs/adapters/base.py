"""What the tasks of other people's games share: their keys, their instances, and the way their code is tried."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from ragen_tasks.envs.games.task import FIRST_TRAIN_SEED, VALIDATION_SIZE
from ragen_tasks.episode import Instance, Split, Task
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.settings.keys import Settings, key
from ragen_tasks.settings.layers import file_of
from ragen_tasks.spec import TaskSpec
from ragen_tasks.user_code.loading import load_object
from ragen_tasks.user_code.runner import Runner
from ragen_tasks.utils.threads import run_blocking

MAX_SEEDS = 1_000_000
#: The default of `max_open_envs`, since each open game has a thread.
OPEN_ENVS = 1024


class SeedRange(Settings):
    """Consecutive seeds."""

    start: NonNegativeInt
    count: int = Field(ge=1, le=MAX_SEEDS)


Seeds = list[NonNegativeInt] | SeedRange


class AdapterSpec(TaskSpec):
    """The keys of `game`, `gem`, `textarena` and `openenv` tasks."""

    env_id: str = key("Names the game")
    env: dict[str, Any] = key("Arguments for the game", default_factory=dict)
    success: str = key("`info.KEY`, `terminated`, `reward > N` or `reward >= N`", default="info.success")
    validation_seeds: Seeds = key("A list, or a range", default=SeedRange(start=0, count=VALIDATION_SIZE))
    train_seeds: Seeds = key("They may not overlap with those", default=SeedRange(start=FIRST_TRAIN_SEED, count=4096))

    temperature: NonNegativeFloat = 0.5
    max_tokens: PositiveInt = 400

    @field_validator("success")
    @classmethod
    def _be_a_rule(cls, rule: str) -> str:
        SuccessRule(rule)
        return rule

    @field_validator("validation_seeds", "train_seeds", mode="before")
    @classmethod
    def _read_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, dict):  # else a fault is reported once for each form that seeds may take
            return SeedRange.parse(seeds, "a range is {start: N, count: N}")
        if not isinstance(seeds, SeedRange) and not (isinstance(seeds, list) and seeds):
            raise ValueError(f"give a list of seeds, or {{start: N, count: N}}, not {seeds!r}")
        return seeds

    @model_validator(mode="after")
    def _keep_seeds_apart(self) -> "AdapterSpec":
        train, validation = self.seeds("train"), self.seeds("validation")
        if len(set(validation)) < len(validation) or len(set(train)) < len(train):
            raise ValueError("a seed is listed twice. Raise `rollouts` to play an instance more often")
        if shared := set(train) & set(validation):
            raise ValueError(f"seed {min(shared)} is in both train_seeds and validation_seeds. Keep them apart")
        return self

    def seeds(self, split: Split) -> Sequence[int]:
        """Those of one split."""
        seeds = self.train_seeds if split == "train" else self.validation_seeds
        return range(seeds.start, seeds.start + seeds.count) if isinstance(seeds, SeedRange) else seeds


S = TypeVar("S", bound=AdapterSpec)


class AdapterTask(Task[S]):
    """An instance is a seed."""

    max_open_episodes = OPEN_ENVS

    def instances(self, split: Split) -> list[Instance]:
        return [{"id": str(seed), "seed": seed} for seed in self.spec.seeds(split)]

    def _trial(self, call: Callable[[], Any]) -> Any:
        """Run the game's code outside any episode, within `step_timeout`."""
        return run_blocking(Runner("the environment", self.spec.step_timeout).call(call))

    @contextmanager
    def _naming_the_task(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.spec.task}: {error}") from error


class SuccessRule:
    """For one episode: `info.KEY`, `terminated`, or its total against a number, as in `reward >= 1`."""

    def __init__(self, rule: str) -> None:
        match = re.fullmatch(r"terminated|info\.(\S+)|reward *(>=?) *(-?\d+(?:\.\d+)?)", rule.strip())
        if match is None:
            raise InputError(f"success: {rule!r} is no rule. Write info.KEY, terminated, reward > N or reward >= N")
        self._key, self._comparison, self._threshold = match.groups()
        self._total = 0.0

    def after_step(self, reward: float, terminated: bool, info: Mapping[str, Any]) -> bool:
        """The verdict so far."""
        self._total = total = round(self._total + reward, 10)
        if self._comparison:
            return total > float(self._threshold) or (self._comparison == ">=" and total == float(self._threshold))
        if self._key and terminated and self._key not in info:
            raise InputError(
                f"success: the episode ended with no {self._key!r} in its info. {suggest(self._key, map(str, info))} "
                "Or use another rule, such as `success: reward > 0`."
            )
        return bool(info.get(self._key)) if self._key else terminated


class Describer:
    """The key `observation`: a template over a tuple's places or a dict's keys, or the name of the user's function."""

    def __init__(self, setting: str) -> None:
        self.setting = setting
        self._function: Callable[..., Any] | None = None
        if file_of(setting) or re.fullmatch(r"[\w.]+:\w+", setting):
            self._function = function = load_object(setting, "observation")
            if not callable(function):
                raise InputError(f"observation: {setting} is no function.")
            self._signature = inspect.signature(function)

    def text(self, observation: Any, **offered: Any) -> str:
        """The observation in words. A function also gets those of `offered` that it has a parameter for."""
        if self._function is None:
            return self._filled(observation)
        wanted = {name: value for name, value in offered.items() if name in self._signature.parameters}
        try:
            self._signature.bind(observation, **wanted)
        except TypeError as error:
            others = f", and may take {' and '.join(offered)} by those names" if offered else ""
            raise InputError(f"observation: {self.setting} must take the observation{others}: {error}.") from None
        text = self._function(observation, **wanted)
        if not isinstance(text, str):
            raise InputError(f"observation: {self.setting} gave a {type(text).__name__}. It must return text.")
        return text

    def _filled(self, observation: Any) -> str:
        parts = observation if isinstance(observation, tuple) else (observation,)
        try:
            return self.setting.format(*parts, **(observation if isinstance(observation, Mapping) else {}))
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"observation: {self.setting!r} does not fit {observation!r} ({error!r}).") from None
