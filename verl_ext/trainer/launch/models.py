"""Choosing the mask or replay, and fused kernels or not, by trying each on a miniature of the run's models."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cache, partial
from typing import Any

import torch
from cachetools import cached
from hydra.errors import InstantiationException
from omegaconf import open_dict
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import get_hf_auto_model_class
from verl.workers.config import HFModelConfig

from ragen_tasks.errors import InputError
from verl_ext.config.view import RunConfig
from verl_ext.popmask.exactness import Probe, by_logits
from verl_ext.popmask.layouts import Layout, picking
from verl_ext.trainer import compat
from verl_ext.trainer.engine.critics import value_model_class
from verl_ext.trainer.engine.engines import MODE_VARIABLE, unfusable_reason
from verl_ext.trainer.engine.teacher import teacher_model

_TEACHER = "distillation.teacher_models.teacher_model.model_path"


def open_model(config: RunConfig, section: str) -> HFModelConfig:
    """A model's config and tokenizer, as verl reads them."""
    model = teacher_model(config) if section == _TEACHER else config.select(section)
    try:
        return omega_conf_to_dataclass(model)
    except InstantiationException as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(
            f"{section}: verl cannot open {model.path}. Is that a model's folder, or its name on the Hub? {cause}"
        ) from None


def settle_models(config: RunConfig, actor: HFModelConfig) -> Iterator[str]:
    """Choose the mode that serves all of the run's models, give it to the workers, and say which it is."""
    policies = [actor] if config.teacher is None else [actor, _open_teacher(config, actor)]
    trials = [_trial(policy, is_critic=False) for policy in policies]
    if config.has_critic:
        trials.append(_trial(open_model(config, "critic.model"), is_critic=True))
        if trials[-1].untried and not trials[0].untried and trials[-1].path == trials[0].path:
            raise InputError(f"{actor.path} gives no critic: {trials[-1].untried}. Set critic.model.path to another.")

    def first_fault(replays: bool) -> str | None:
        return next((f"{trial.path}: {fault}" for trial in trials if (fault := trial.fault(replays))), None)

    mode, obstacle = config.ext.pop_mask, first_fault(replays=False)
    untried = next((f"{trial.path}: {trial.untried}" for trial in trials if trial.untried), None)
    if obstacle and mode in ("tree", "off"):
        raise InputError(f"The pop mask cannot serve {obstacle}. Set ext.pop_mask=auto or replay.")
    if mode == "auto":
        obstacle = obstacle or untried
        mode = "replay" if obstacle else "tree"
    if mode == "replay" and (fault := first_fault(replays=True)):
        raise InputError(f"Not even replay is exact for {fault}. See the families in docs/reference/pop-mask.md.")
    config.raw.ext.pop_mask = mode
    with open_dict(config.raw):
        config.worker_variables[MODE_VARIABLE] = mode  # an engine sees no `ext`
    why = f", since no mask can serve {obstacle}" if obstacle else ", as a control" if mode == "off" else ""
    yield f"pop mask: {mode}{why}."
    if untried and untried != obstacle:
        yield f"packed sequences were not compared with separate passes for {untried}."
    elif not untried and mode != "off":
        yield "in a miniature of the model, a packed sequence equals separate passes."

    if config.teacher is not None:
        yield f"teacher: {config.teacher.model_path}, on the training ranks."
    if actor.use_fused_kernels is not False:
        config.model.use_fused_kernels = all(_can_fuse(policy, mode == "replay") for policy in policies)


def _open_teacher(config: RunConfig, student: HFModelConfig) -> HFModelConfig:
    teacher = open_model(config, _TEACHER)
    if not student.tokenizer.get_vocab().items() <= teacher.tokenizer.get_vocab().items():
        raise InputError(
            f"{_TEACHER}: {teacher.path} has another vocabulary than {student.path}, so it cannot score the student's "
            "tokens. Take a teacher with the same tokenizer."
        )
    return teacher


def _can_fuse(model: HFModelConfig, replays: bool) -> bool:
    trial = _trial(model, is_critic=False)
    reason = unfusable_reason(model.hf_config) or trial.fault(replays, fused=True)
    if model.use_fused_kernels and reason:
        raise InputError(
            f"Fused kernels cannot serve {model.path}: {reason}. Set actor_rollout_ref.model.use_fused_kernels=false."
        )
    return model.use_fused_kernels or not (reason or trial.untried)


class _Trial:
    """A model's miniature, in the class and under the patches that verl's engine gives it."""

    def __init__(self, model: HFModelConfig, is_critic: bool) -> None:
        config = deepcopy(model.hf_config)
        if is_critic:
            config.num_labels = 1
        kind = (value_model_class if is_critic else get_hf_auto_model_class)(config)
        is_auto = hasattr(kind, "from_config")
        self._probe = Probe(
            config, partial(kind.from_config, trust_remote_code=model.trust_remote_code) if is_auto else kind
        )
        self._patched = partial(compat.patched_as_in_training, removes_padding=model.use_remove_padding)
        self.path, self.untried = model.path, self._probe.untried
        self.fault = cache(self._fault)

    def _fault(self, replays: bool, fused: bool = False) -> str | None:
        return self._probe.fault(
            replays, partial(self._patched, fused=fused), _by_fused_kernels if fused else by_logits
        )


_trial = cached({}, key=lambda model, is_critic: (model.path, model.hf_config.to_json_string(), is_critic))(_Trial)


def _by_fused_kernels(model: Any, layout: Layout, labels: torch.Tensor) -> torch.Tensor:
    with picking(model, layout.picks):
        return model(**layout.inputs, shift_labels=labels[None], return_dict=True, use_cache=False).log_probs.flatten()
