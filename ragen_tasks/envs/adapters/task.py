"""Tasks of kind `game`: anyone's Gymnasium environment, described by a YAML."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator
from tqdm import tqdm

from ragen_tasks.baselines.estimates import Sampler
from ragen_tasks.envs.adapters.environment import ThreadedEnvironment
from ragen_tasks.envs.adapters.instance_files import content, ignores_options, read_instance_file
from ragen_tasks.envs.adapters.loading import Wrapper, env_maker, load_wrapper
from ragen_tasks.envs.adapters.observations import Describer
from ragen_tasks.envs.adapters.randomness import GlobalRandomness, uses_global_randomness
from ragen_tasks.envs.adapters.seeds import SeedSettings
from ragen_tasks.envs.adapters.success import SuccessRule
from ragen_tasks.envs.adapters.text import TextAdapter
from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.envs.games.spec import GameSpec
from ragen_tasks.envs.games.task import GameTask
from ragen_tasks.episode import Baseline, Bounds, Instance, Split
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, key
from ragen_tasks.user_code.lanes import Lane, TookTooLong, try_once
from ragen_tasks.user_code.shared_state import must_run_alone

#: The defaults of `max_open_envs`. Each open environment has a thread, and those that run share the time limit's cores.
OPEN_ENVS, RUNNING_ENVS = 1024, 64
#: An environment whose episodes take longer is not played for a floor.
SLOW_EPISODE_SECONDS = 0.02

logger = logging.getLogger(__name__)


class CustomSpec(SeedSettings, GameSpec):
    """The keys of a Gymnasium task."""

    is_built_in = False

    env_id: str = key("A Gymnasium id, or `file.py:Class`", Trait.CODE)
    env: dict[str, Any] = Field(default_factory=dict)
    wrappers: list[Wrapper] = key("The innermost first", Trait.CODE, default_factory=list)
    actions: dict[str, Any] | None = Field(None, min_length=1)  # each word, and what the environment is given for it
    observation: str | None = key("A template or function that gives the state's text", Trait.CODE, default=None)
    success: str = "info.success"
    validation_instances: Path | None = key("A JSON Lines file", Trait.PATH, default=None)
    train_instances: Path | None = key("A JSON Lines file", Trait.PATH, default=None)

    kind: Literal["game"]
    version: PositiveInt = 2
    rollouts: PositiveInt = 16
    temperature: NonNegativeFloat = 0.5
    max_turns: PositiveInt = 5
    max_actions_per_turn: PositiveInt = 1
    max_tokens: PositiveInt = 400
    max_context_tokens: PositiveInt = 4096

    @field_validator("wrappers", mode="before")
    @classmethod
    def _spell_wrappers(cls, wrappers: Any) -> Any:
        form = "give a list, each entry a name or {NAME: {KEY: VALUE}}"
        if not isinstance(wrappers, list):
            raise ValueError(form)
        spelled: list[Any] = [{wrapper: {}} if isinstance(wrapper, str) else wrapper for wrapper in wrappers]
        for wrapper in spelled:
            if not isinstance(wrapper, dict) or len(wrapper) != 1:
                raise ValueError(f"{form}, not {wrapper!r}")
        return spelled

    @model_validator(mode="after")
    def _have_one_source_of_instances(self) -> "CustomSpec":
        if self.train_instances and not self.validation_instances:
            raise ValueError("train_instances needs validation_instances, a file of other instances")
        for name in ("validation_seeds", "train_seeds"):
            if self.validation_instances and getattr(self, name) != SeedSettings.model_fields[name].default:
                raise ValueError(f"the instances come from files, so remove {name}. A line may have a `seed`")
        return self

    def brings_validation_set(self) -> bool:
        return self.validation_instances is not None

    @field_validator("actions", mode="before")
    @classmethod
    def _spell_actions(cls, actions: Any) -> Any:
        if not isinstance(actions, list | dict):
            return actions
        if any(word is None or isinstance(word, bool) for word in actions):
            raise ValueError("YAML reads yes, no, on, off and null as something other than words. Put them in quotes")
        words = Words(map(str, actions)).words
        return dict(zip(words, actions.values() if isinstance(actions, dict) else actions, strict=True))

    @field_validator("success")
    @classmethod
    def _be_a_rule(cls, rule: str) -> str:
        SuccessRule(rule)
        return rule

    def open(self) -> "CustomTask":
        return CustomTask(self)


class CustomTask(GameTask[CustomSpec]):
    """An instance is a seed, or a line of a file."""

    def __init__(self, spec: CustomSpec) -> None:
        super().__init__(spec)
        settings = {"render_mode": "ansi", **spec.env} if spec.observation == "render" else spec.env
        with self._naming_the_task():  # the user's code is loaded once, so that editing it does not change a run
            self._make_bare_env = env_maker(spec.env_id, settings)
            self._wrappers = [load_wrapper(wrapper) for wrapper in spec.wrappers]
            self._describer = None if spec.observation is None else Describer(spec.observation)
        with self.make_env() as env:
            words = env.action_space.words if isinstance(env.action_space, Words) else None
            game_class = type(env.unwrapped)
        self._sampler = Sampler(self.make_env, words, spec.action_budget) if words else None
        self._episode_seconds: deque[float] = deque(maxlen=256)
        file = spec.validation_instances
        self._validation = self.read_instances(file) if file else spec.seeded_instances("validation")
        self.uses_global_randomness = uses_global_randomness(self._reset_once, spec.step_timeout)
        if self.uses_global_randomness:
            logger.warning(
                "%s uses the global generator of `random` or NumPy, so its steps run one at a time to stay repeatable. "
                "With `self.np_random` they would run concurrently.",
                spec.task,
            )
        is_users = not game_class.__module__.startswith(("gymnasium.", "ragen_tasks."))
        runs_alone = is_users and not self.uses_global_randomness and must_run_alone(game_class, True)
        self.max_open_episodes = 1 if runs_alone else OPEN_ENVS
        self.max_running_calls = 1 if self.uses_global_randomness else spec.max_open_envs or RUNNING_ENVS

    def _reset_once(self) -> None:
        with self.make_env() as env:
            env.reset(seed=self._validation[0]["seed"], options={"instance": self._validation[0]})

    def new_environment(self, instance: Instance, rollout: int) -> ThreadedEnvironment:
        return ThreadedEnvironment(
            self.spec,
            self.make_env,
            instance,
            rollout,
            owns_randomness=self.uses_global_randomness,
            needs_thread=self.spec.step_timeout is not None or self.spec.max_open_envs != 1,
            on_close=self._episode_seconds.append,
        )

    def make_env(self) -> TextAdapter:
        with self._naming_the_task():
            env = self._make_bare_env()
            try:
                for wrap in self._wrappers:
                    env = wrap(env)
                return TextAdapter(env, self.spec.actions, self._describer, SuccessRule(self.spec.success))
            except InputError:
                env.close()
                raise

    @contextmanager
    def _naming_the_task(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.spec.task}: {error}") from error

    def instances(self, split: Split) -> list[Instance]:
        spec = self.spec
        if split == "validation":
            return list(self._validation)
        if not spec.validation_instances:
            return spec.seeded_instances(split)
        if not spec.train_instances:
            raise InputError(f"{spec.task} has no training instances. Set `train_instances` to a file of them.")
        training, held_out = self.read_instances(spec.train_instances), set(map(content, self._validation))
        if shared := [instance["id"] for instance in training if content(instance) in held_out]:
            raise InputError(f"{spec.train_instances}: {shared[0]} is also a validation instance. Keep them apart.")
        return training

    def read_instances(self, path: Path) -> list[Instance]:
        instances = read_instance_file(path)
        if first := next((instance for instance in instances if instance["options"]), None):
            self._refuse_unread_options(first, path)
        return instances

    def _refuse_unread_options(self, instance: Instance, path: Path) -> None:
        def probe() -> bool:
            with closing(self.make_env()) as env:
                return ignores_options(env.env, instance)

        ignores = False
        with GlobalRandomness(instance["seed"]).in_place(), suppress(Exception):  # the episodes will report that
            ignores = try_once(probe, self.spec.step_timeout)
        if ignores:
            raise InputError(
                f"{path}: {self.spec.env_id} ignores the `options` of its reset, so the keys "
                f"{', '.join(instance['options'])} would have no effect. Read them there, or in a wrapper."
            )

    def resources(self) -> dict[str, Any]:
        if not self.spec.validation_instances:
            return {}
        return {"instances": hashlib.sha256("".join(map(content, self._validation)).encode()).hexdigest()[:16]}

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
        lane, floors = Lane(), []
        try:
            for instance in tqdm(instances, f"{self.spec.task}: random play", delay=1, leave=False):
                floors.append(lane.wait_for(partial(sampler.at_random, instance), self.spec.step_timeout))
        except TookTooLong:
            raise TimeoutError(f"random play hung on instance {instance['id']!r}") from None
        except Exception as error:
            raise RuntimeError(f"random play on instance {instance['id']!r} raised {error!r}") from error
        finally:
            lane.stop()
        return floors

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        if (sampler := self._sampler) is None:
            return [Baseline("random", {}, "not computed: the task lists no `actions` to choose from")]
        return [
            sampler.random_baseline(instances),
            sampler.blind_baseline(instances),
            sampler.hindsight_baseline(instances),
        ]
