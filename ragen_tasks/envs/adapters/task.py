"""Tasks of kind `game`: anyone's Gymnasium environment, described by a YAML."""

import hashlib
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

from pydantic import PositiveInt, field_validator, model_validator
from tqdm import tqdm

from ragen_tasks.baselines.estimates import Sampler
from ragen_tasks.envs.adapters.base import OPEN_ENVS, AdapterSpec, AdapterTask, Describer
from ragen_tasks.envs.adapters.instance_files import content, ignores_options, read_instance_file
from ragen_tasks.envs.adapters.text import TextAdapter, Wrapper, env_maker, load_wrapper
from ragen_tasks.envs.games.gym import GameSpec, GymEnvironment
from ragen_tasks.envs.games.task import GameTask
from ragen_tasks.envs.games.words import Words
from ragen_tasks.episode import Baseline, Bounds, Instance, Split
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, key
from ragen_tasks.user_code.blame import in_words
from ragen_tasks.user_code.randomness import OwnRandomness, global_state
from ragen_tasks.user_code.shared_state import must_run_alone

#: How many games step at once by default. They share the cores within their time limit.
RUNNING_ENVS = 64
#: An environment whose episodes take longer is not played for a floor.
SLOW_EPISODE_SECONDS = 0.02

logger = logging.getLogger(__name__)


class CustomSpec(AdapterSpec, GameSpec):
    """The keys of a Gymnasium task."""

    is_built_in = False

    env_id: str = key("A registered id, `module:Id-v0`, `module:Class` or `file.py:Class`", Trait.CODE)
    wrappers: list[Wrapper] = key("Names or `{NAME: {KEY: VALUE}}`, innermost first", Trait.CODE, default_factory=list)
    actions: dict[str, Any] | None = key("A list of words, or `{WORD: VALUE}`", default=None, min_length=1)
    observation: str | None = key("`render`, a template or `file.py:function`", Trait.CODE, default=None)
    validation_instances: Path | None = key("A JSON Lines file, in place of the seeds", Trait.PATH, default=None)
    train_instances: Path | None = key("The same, for training", Trait.PATH, default=None)

    kind: Literal["game"]
    instructions: str
    version: PositiveInt = 3
    rollouts: PositiveInt = 16
    max_turns: PositiveInt = 5
    max_actions_per_turn: PositiveInt = 1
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
            if self.validation_instances and getattr(self, name) != AdapterSpec.model_fields[name].default:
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

    def open(self) -> "CustomTask":
        return CustomTask(self)


class CustomTask(AdapterTask[CustomSpec], GameTask[CustomSpec]):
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
        self._validation = self.read_instances(file) if file else super().instances("validation")
        self.uses_global_randomness = self._resets_with_global_randomness(self._validation[0])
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

    def _resets_with_global_randomness(self, instance: Instance) -> bool:
        """Whether it seeds a global generator or draws from one, before it returns, raises or runs out of time."""

        def reset() -> None:
            with self.make_env() as env:
                env.reset(seed=instance["seed"], options={"instance": instance})

        with OwnRandomness(2**31 - 1, is_global=True).in_use():
            before = global_state()
            with suppress(Exception):  # the episodes will report that
                self._trial(reset)
            return global_state() != before

    def new_environment(self, instance: Instance, rollout: int) -> GymEnvironment:
        randomness = OwnRandomness(instance["seed"], self.uses_global_randomness)
        return GymEnvironment(self.spec, self.make_env, instance, rollout, randomness, self._episode_seconds.append)

    def make_env(self) -> TextAdapter:
        with self._naming_the_task():
            env = self._make_bare_env()
            try:
                for wrap in self._wrappers:
                    env = wrap(env)
                return TextAdapter(env, self.spec.actions, self._describer, self.spec.success)
            except InputError:
                env.close()
                raise

    def instances(self, split: Split) -> list[Instance]:
        spec = self.spec
        if split == "validation":
            return list(self._validation)
        if not spec.validation_instances:
            return super().instances(split)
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
        with OwnRandomness(instance["seed"], is_global=True).in_use(), suppress(Exception):  # the episodes report that
            ignores = self._trial(probe)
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
        if self._episode_seconds and median(self._episode_seconds) > SLOW_EPISODE_SECONDS:
            return self._no_bounds(instances, "its environment is slow")
        bounds = []
        for instance in tqdm(instances, f"{self.spec.task}: random play", delay=1, leave=False):
            try:
                bounds.append(Bounds(floor=self._trial(partial(self._sampler.at_random, instance))))
            except Exception as error:
                return self._no_bounds(instances, in_words(f"random play on instance {instance['id']!r}", error))
        return bounds

    def _no_bounds(self, instances: Sequence[Instance], reason: str) -> list[Bounds]:
        logger.warning("%s has no floor: %s. `ragen-tasks baselines` plays for one.", self.spec.task, reason)
        return super().bounds(instances)

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        if self._sampler is None:
            return [Baseline("random", {}, "not computed: the task lists no `actions` to choose from")]
        return [*self._sampler.baselines(instances), self._sampler.hindsight_baseline(instances)]
