"""The settings under `ext.`. Hydra composes a misspelt key without complaint, so they are validated here."""

from functools import cache
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import field_validator

from ragen_tasks.episode.parts import format_class
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.migrations.training import former_env_keys, with_current_settings
from ragen_tasks.settings.keys import Settings, Trait, declared_keys, key
from ragen_tasks.spec import TaskSpec, load_spec, spec_classes
from verl_ext.algorithms.rewards.settings import RewardSettings

_RULES = ("upper_bound", "paper", "spread", "top_p", "softmax_top_p", "none")


class RejectionSettings(Settings):
    """The keys under `ext.rejection`."""

    rule: str = key("The name of a rule, or `file.py:function`", Trait.CODE, default="none")
    keep: float = key("The share of a step's instances that is kept", default=0.5, gt=0, le=1)
    k: float = key("The weight of the standard deviation in `upper_bound`", default=1.0, ge=0)
    top_p: float = key("For the two top-p rules, in place of `keep`", default=0.9, gt=0, le=1)

    @field_validator("rule")
    @classmethod
    def _name_or_function(cls, rule: str) -> str:
        if rule not in _RULES and ":" not in rule:
            raise ValueError(f"give a rule's name, or your own as file.py:function. {suggest(rule, _RULES)}")
        return rule

    @property
    def is_top_p(self) -> bool:
        """Whether the scores decide how much is kept, and not `keep`."""
        return self.rule in ("top_p", "softmax_top_p")


class CollapseSettings(Settings):
    """The keys under `ext.collapse`."""

    freq: int = key("Steps between measurements; 0 is never", default=0, ge=0)
    samples: int = key("Pieces of reasoning that are scored", default=64, ge=2, le=1024)


class ExtSettings(Settings):
    """The keys under `ext`. In Ray's workers, `device` and `pop_mask` are never `auto`."""

    tasks: list[str] = key("Task names or YAML paths; none under `+ext=pop_mask`", Trait.PATH, Trait.RESUMABLE)
    device: Literal["auto", "cpu", "cuda"] = key("Or `cpu`, `cuda`", Trait.OPERATIONAL, default="auto")
    pop_mask: Literal["auto", "tree", "replay", "off"] = key(
        "`tree` is the mask, and `replay` serves [the models that it cannot](pop-mask.md#model-families). `auto` "
        "chooses and says which. `off` trains wrongly on purpose, as a control",
        Trait.RESUMABLE,
        default="auto",
    )
    stabilize: bool | None = key("In `+ext=starpo`: `false` is plain StarPO", Trait.RESUMABLE, default=None)
    rewards: RewardSettings = RewardSettings()
    rejection: RejectionSettings = RejectionSettings()
    bi_level_gae: bool = key("[Each turn keeps its own reward](#turn-level-rewards). Needs a critic", default=False)
    gigpo: float = key("The weight of [GiGPO's step advantage](rewards.md#gigpo)", default=0.0, ge=0)
    turn_gamma: float = key("The discount from turn to turn, for those two", default=0.95, ge=0, le=1)
    think_end_token: str | int | None = key("As in lm-eval: a reply is reasoning up to this text or id", default=None)

    max_failed_share: float = key("Of a batch, before the run stops", Trait.OPERATIONAL, default=0.1, ge=0, lt=1)
    hang_seconds: float = key(
        "For a call of your own reward, and the default `step_timeout` of a game", Trait.OPERATIONAL, default=120, gt=0
    )
    max_gap: float | None = key("The mean gap that stops the run, in nats", Trait.OPERATIONAL, default=None, gt=0)
    allow_overlap: bool = key("Train on validation instances too", Trait.RESUMABLE, default=False)
    transcript_freq: int = key(
        "Steps between saved episodes; -1 for validation steps alone", Trait.OPERATIONAL, default=10
    )
    collapse: CollapseSettings = key(
        "See [collapse](rewards.md#collapse-and-early-stopping)", Trait.OPERATIONAL, default=CollapseSettings()
    )
    early_stop: bool = key("End a run that has collapsed, by RAGEN-2's rules", Trait.OPERATIONAL, default=False)

    recipe: str | None = key("", Trait.OPERATIONAL, default=None)  # each shipped one names itself
    overrides: dict[str, Any] = key("", Trait.RESUMABLE, default={})  # the tasks' keys that stand beside these

    @field_validator("pop_mask", mode="before")
    @classmethod
    def _read_yaml_off(cls, value: Any) -> Any:
        return "off" if value is False else value

    @classmethod
    def of(cls, ext: DictConfig) -> "ExtSettings":
        """Validate the `ext` section of a config, or raise `InputError`."""
        written: Any = OmegaConf.to_container(ext, resolve=True)
        if not isinstance(written.get("env"), dict | None):
            raise InputError(f"ext.env must hold keys and values, such as ext.env.top_k=1, not {written['env']!r}.")
        values = with_current_settings(written)
        own = {name: values.pop(name) for name in cls.model_fields if name in values and name != "overrides"}
        overrides = _given(values | {"env": _given(values["env"]) or None})
        for name in sorted(overrides.keys() - task_keys().keys()):
            raise InputError(f"ext: unknown key {name!r}. {suggest(name, [*own, *task_keys()])}")
        return cls.parse({**own, "overrides": overrides}, "ext")

    def specs(self) -> list[TaskSpec]:
        """The tasks, with these settings laid over them. In a mix, a key of `env` reaches the tasks that have it."""
        env = self.overrides.get("env", {})
        envs = [env] * len(self.tasks)
        if env and len(self.tasks) > 1:
            known = [
                {*spec.model_dump().get("env", {}), *former_env_keys(spec.kind)} for spec in map(load_spec, self.tasks)
            ]
            if unknown := sorted(set(env).difference(*known)):
                choices = set().union(*known)
                raise InputError(f"ext.env: no task has the key {unknown[0]!r}. {suggest(unknown[0], choices)}")
            envs = [{name: value for name, value in env.items() if name in own} for own in known]
        specs = [self._spec(task, own) for task, own in zip(self.tasks, envs, strict=True)]
        if len({spec.task for spec in specs}) < len(specs):
            raise InputError(
                f"ext.tasks names a task twice: {[spec.task for spec in specs]}. Give each its own `task:`."
            )
        if self.think_end_token is not None and any(format_class(spec).is_running_text for spec in specs):
            raise InputError(
                "ext.think_end_token would remove part of a running text. Set it to null, or ext.format=tags."
            )
        return specs

    def _spec(self, task: str, env: dict[str, Any]) -> TaskSpec:
        keys = self.overrides | {"env": env or None}
        if self.recipe == "agentic_rag_paper" and keys.get("pop_rule") == "paper":
            others = _given(keys | {"pop_rule": None})  # the recipe's rule gives way in an ablation without the stack
            keys = keys if load_spec(task, others).memory == "stack" else others
        spec = load_spec(task, keys)
        if spec.step_timeout is None or "step_timeout" in spec.model_fields_set:
            return spec
        return spec.model_copy(update={"step_timeout": self.hang_seconds})


@cache
def task_keys() -> dict[str, Any]:
    """Each key that some kind of task declares for training, and those under `env`, all null."""
    keys = (found for kind in spec_classes().values() for found in declared_keys(kind.load()))
    names = [found.name.split(".") for found in keys if Trait.EVALUATION not in found.traits]
    return {name[0]: None for name in names} | {"env": {name[1]: None for name in names if name[:-1] == ["env"]}}


def _given(keys: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if value is not None}
