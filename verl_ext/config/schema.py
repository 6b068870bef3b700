"""The settings under `ext.`. Hydra composes a misspelt key without complaint, so they are validated here."""

from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, field_validator

from ragen_tasks.episode.parts import format_class
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.settings.keys import Settings
from ragen_tasks.spec import TaskSpec, load_spec
from verl_ext.algorithms.rewards.settings import RewardSettings
from verl_ext.config.recipes import recipe_values

TASK_KEYS = {
    "max_turns",
    "max_tokens",
    "max_context_tokens",
    "memory",
    "history",
    "pop_rule",
    "without_actions",
    "format",
    "max_observation_tokens",
    "retry_note",
    "step_timeout",
    "max_open_envs",
    "check_server",
    "encoding",
    "system",
    "instructions",
    "prompt_template",
    "outcome",
    "judge",
    "tools",
    "tool_timeout",
    "max_tool_chars",
    "num_fewshot",
    "show_room",
    "agent",
}

_RULES = ("upper_bound", "paper", "spread", "top_p", "softmax_top_p", "none")


class RejectionSettings(Settings):
    """The keys under `ext.rejection`."""

    rule: str  # one of `_RULES`, or a user's function
    keep: float = Field(gt=0, le=1)
    k: float = Field(ge=0)
    top_p: float = Field(gt=0, le=1)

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

    freq: int = Field(ge=0)  # 0 is never
    samples: int = Field(ge=2, le=1024)


class ExtSettings(Settings):
    """The keys under `ext`, frozen. Where Hydra or verl hands us a config, it is validated once and then passed on.

    The launching process holds what the user asked for. In Ray's workers, `device` and `pop_mask` are never `auto`.
    """

    tasks: list[str]  # none under +ext=pop_mask, where the dataset, agent loop and reward are the user's
    device: Literal["auto", "cpu", "cuda"]
    pop_mask: Literal["auto", "tree", "replay", "off"]
    max_failed_share: float = Field(ge=0, lt=1)
    hang_seconds: float = Field(gt=0)
    max_gap: float | None = Field(None, gt=0)  # by default, what the number format explains
    allow_overlap: bool = False
    transcript_freq: int
    stabilize: bool | None = None  # a key of starpo.yaml alone, whose other values follow from it
    think_end_token: str | int | None = None
    bi_level_gae: bool
    gigpo: float = Field(ge=0)
    turn_gamma: float = Field(ge=0, le=1)
    rewards: RewardSettings
    rejection: RejectionSettings
    collapse: CollapseSettings
    early_stop: bool

    # These replace the tasks' own values. None keeps them.
    max_turns: int | None
    max_tokens: int | None
    max_context_tokens: int | None
    memory: str | None = None
    history: int | None = None
    pop_rule: str | None = None
    without_actions: list[str] | None = None
    format: str | None = None
    max_observation_tokens: int | None = None
    retry_note: str | None = None
    step_timeout: float | None = None
    max_open_envs: int | None = None
    check_server: bool | None = None
    encoding: str | None = None
    system: str | None = None
    instructions: str | None = None
    prompt_template: str | None = None
    outcome: str | None = None
    judge: dict[str, Any] | None = None
    tools: list[Any] | None = None
    tool_timeout: float | None = None
    max_tool_chars: int | None = None
    num_fewshot: int | None = None
    show_room: bool | None = None
    agent: str | None = None
    env: dict[str, Any]

    @field_validator("pop_mask", mode="before")
    @classmethod
    def _read_yaml_off(cls, value: Any) -> Any:
        return "off" if value is False else value

    @classmethod
    def of(cls, ext: DictConfig) -> "ExtSettings":
        """Validate the `ext` section of a config, or raise `InputError`.

        A key that it lacks, as those of +ext=pop_mask and of earlier releases do, has its value of base.yaml.
        """
        values: Any = OmegaConf.to_container(ext, resolve=True)
        values = _laid_over(recipe_values("base")["ext"], values)
        return cls.parse(values, "ext")

    def specs(self) -> list[TaskSpec]:
        """The tasks, with these settings laid over them. In a mix, a key of `env` reaches the tasks that have it."""
        keys = self.model_dump(include=TASK_KEYS, exclude_none=True)
        env = {key: value for key, value in self.env.items() if value is not None}
        for alias in keys.keys() & {"outcome", "pop_rule"}:  # which a recipe may set
            env.pop(alias, None)
        envs = [env] * len(self.tasks)
        if env and len(self.tasks) > 1:
            known = [load_spec(task).model_dump().get("env", {}) for task in self.tasks]
            if unknown := sorted(set(env).difference(*known)):
                choices = set().union(*known)
                raise InputError(f"ext.env: no task has the key {unknown[0]!r}. {suggest(unknown[0], choices)}")
            envs = [{key: value for key, value in env.items() if key in own} for own in known]
        specs = [load_spec(task, {**keys, "env": own or None}) for task, own in zip(self.tasks, envs, strict=True)]
        if len({spec.task for spec in specs}) < len(specs):
            raise InputError(
                f"ext.tasks names a task twice: {[spec.task for spec in specs]}. Give each its own `task:`."
            )
        if self.think_end_token is not None and any(format_class(spec).is_running_text for spec in specs):
            raise InputError(
                "ext.think_end_token would remove part of a running text. Set it to null, or ext.format=tags."
            )
        return [self._with_time_limit(spec) for spec in specs]

    def _with_time_limit(self, spec: TaskSpec) -> TaskSpec:
        """`hang_seconds` replaces the default of a task's `step_timeout`."""
        if spec.step_timeout is None or "step_timeout" in spec.model_fields_set:
            return spec
        return spec.model_copy(update={"step_timeout": self.hang_seconds})


def _laid_over(defaults: Any, values: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(values, dict)):
        return values
    return defaults | {key: _laid_over(defaults.get(key), value) for key, value in values.items()}
