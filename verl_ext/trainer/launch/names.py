"""Resolving the names in a config as Ray's workers will, so that a wrong one stops the run before it starts."""

import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import torch
from hydra.utils import get_class
from omegaconf import OmegaConf
from verl.experimental.agent_loop.utils import resolve_config_path
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.checkpoint_callback import build_checkpoint_callback
from verl.trainer.ppo.reward import resolve_reward_manager_cls
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.dataset.rl_dataset import get_dataset_class
from verl.utils.import_utils import load_extern_object
from verl.utils.tracking import Tracking

from ragen_tasks.errors import InputError, suggest
from verl_ext.config.view import RunConfig
from verl_ext.trainer import compat
from verl_ext.trainer.dataset import TaskDataset
from verl_ext.trainer.launch.faults import all_faults, blaming
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop

_MODULES = "VERL_USE_EXTERNAL_MODULES"
_PLUGIN = "verl_ext.trainer.plugin"
_ACTOR = "actor_rollout_ref.actor"
_MANAGERS = ("naive", "dapo")

#: The estimators that verl's synchronous trainer cannot serve, and what it does not give them.
_LACKING = {
    "remax": "the reward of a greedy rollout",
    "gdpo": "the parts of the reward",
    "optimal_token_baseline": "the squared probabilities",
    "tir_optimal_token_baseline": "the squared probabilities",
}


def join_external_modules(config: RunConfig) -> list[str]:
    """Have the workers load ours first, and then the user's, from the config and the environment. Gives the user's."""
    variables = config.worker_variables
    named = f"{variables[_MODULES] or ''},{os.environ.get(_MODULES, '')}".replace(" ", "").split(",")
    own = [name for name in dict.fromkeys(named) if name not in ("", _PLUGIN)]
    variables[_MODULES] = ",".join([_PLUGIN, *own])
    return own


def check_names(config: RunConfig) -> None:
    """Raise `InputError` for the names that lead nowhere, or to a function that verl could not call."""
    for module in [_PLUGIN, *join_external_modules(config)]:
        with blaming(f"{_MODULES}: {module}"):
            import_module(module)
    with all_faults() as faults:
        for check in (_check_estimator, _check_losses, _check_reward, _check_dataset, _check_trainer, _check_rollout):
            with faults:
                check(config)
        for role in config.trained_roles:
            with faults, blaming(f"{role}.optim"):
                optimizer = omega_conf_to_dataclass(config.select(f"{role}.optim"))
                getattr(import_module(optimizer.optimizer_impl), optimizer.optimizer)


def check_agent_loops(config: RunConfig, names: Iterable[str]) -> None:
    """Each of them must be registered, and in a run of tasks must play their episodes."""
    known = dict(compat.agent_loops())
    if path := config.rollout.agent.agent_loop_config_path:
        with blaming("actor_rollout_ref.rollout.agent.agent_loop_config_path"):
            entries: Any = OmegaConf.load(resolve_config_path(path))
            known |= {entry.name: entry for entry in entries}
    for name in names:
        _check_choice("The agent loop", name, known)
        with blaming(f"The agent loop {name}"):
            loop = get_class(known[name]["_target_"])
        if config.ext.tasks and not issubclass(loop, EpisodeLoop):
            raise InputError(
                f"The agent loop {name} cannot play tasks. Use it with +ext=pop_mask and a dataset of verl's, or give "
                "the task an agent of your own with ext.agent=file.py:function."
            )
        if not config.ext.tasks and issubclass(loop, EpisodeLoop):
            raise InputError(f"The agent loop {name} plays tasks, and ext.tasks names none.")


def _check_rollout(config: RunConfig) -> None:
    _check_choice("actor_rollout_ref.rollout.name", config.rollout.name, compat.rollout_names())
    with blaming("actor_rollout_ref.rollout"):
        omega_conf_to_dataclass(config.rollout)
    check_agent_loops(config, [config.rollout.agent.default_agent_loop])


def _check_dataset(config: RunConfig) -> None:
    with blaming("data.custom_cls"), redirect_stdout(None):
        dataset = get_dataset_class(config.data)
    if config.ext.tasks and not issubclass(dataset, TaskDataset):
        raise InputError("data.custom_cls would replace the tasks' instances. For your own dataset, use +ext=pop_mask.")


def _check_trainer(config: RunConfig) -> None:
    with blaming("trainer.checkpoint_callback_class"):
        build_checkpoint_callback(config.raw)
    loggers = config.trainer.logger
    for name in [loggers] if isinstance(loggers, str) else loggers:
        _check_choice("trainer.logger", name, [*Tracking.supported_backend, "tracking"])
    named = config.trainer.v1.sampler.custom_sampler
    if named and named.get("path") and named.get("name"):
        sampler = load_extern_object(named.path, named.name)
        if not (isinstance(sampler, type) and issubclass(sampler, ReplayBuffer)):
            raise InputError(
                f"trainer.v1.sampler.custom_sampler: {named.name} must be a subclass of verl's ReplayBuffer, "
                "so that failed episodes and dead workers are noticed."
            )


def _check_estimator(config: RunConfig) -> None:
    key, name = "algorithm.adv_estimator", config.algorithm.adv_estimator
    _check_choice(key, name, core_algos.ADV_ESTIMATOR_REGISTRY)
    if name in _LACKING:
        raise InputError(f"{key}={name} needs {_LACKING[name]}, which verl's trainer never gives it. Use grpo or rloo.")
    if name == "gae" and not config.has_critic:
        raise InputError(f"{key}=gae needs a critic's values. Remove critic.enable=false, or use grpo.")
    if name not in ("gae", "grpo"):  # verl calls these two in ways of their own
        arguments = ("token_level_rewards", "response_mask", "config", "index")
        _check_call(f"{key}={name}", core_algos.get_adv_estimator_fn(name), arguments)


def _check_losses(config: RunConfig) -> None:
    actor, key = config.actor, f"{_ACTOR}.policy_loss.loss_mode"
    _check_choice(key, actor.policy_loss.loss_mode, core_algos.POLICY_LOSS_REGISTRY)
    _check_call(
        f"{key}={actor.policy_loss.loss_mode}",
        core_algos.get_policy_loss_fn(actor.policy_loss.loss_mode),
        ("old_log_prob", "log_prob", "advantages", "response_mask", "loss_agg_mode", "config", "rollout_is_weights"),
    )
    ones = torch.ones(1, 1)
    with blaming(f"{_ACTOR}.loss_agg_mode"):
        core_algos.agg_loss(ones, ones, actor.loss_agg_mode)
    for key in (f"{_ACTOR}.kl_loss_type", "algorithm.kl_penalty"):
        try:
            core_algos.kl_penalty(ones, ones, config.select(key))
        except NotImplementedError:
            raise InputError(f"{key}: verl has no {config.select(key)}. Use k1, k2, k3 or abs.") from None
    _check_choice("algorithm.kl_ctrl.type", config.algorithm.kl_ctrl.type, ("fixed", "adaptive"))


def _check_reward(config: RunConfig) -> None:
    # Other managers may start workers, or call the function in another way.
    is_plain = config.reward.reward_manager.source == "register" and config.reward.reward_manager.name in _MANAGERS
    with blaming("reward.reward_manager"):
        manager = resolve_reward_manager_cls(config.raw)
        if is_plain:
            manager(config=config.raw, tokenizer=None, compute_score=None)
    named = config.reward.custom_reward_function
    if not named.path:
        return
    with blaming("reward.custom_reward_function"):
        function = load_extern_object(named.path, named.name)
    if is_plain:
        arguments = ("data_source", "solution_str", "ground_truth", "extra_info", *named.get("reward_kwargs", {}))
        _check_call(f"reward.custom_reward_function {named.name}", function, arguments)


def _check_choice(key: str, name: str, choices: Iterable[str]) -> None:
    if name not in choices:
        raise InputError(f"{key}: verl knows no {name!r}. {suggest(str(name), choices)}")


def _check_call(what: str, function: Callable[..., Any], arguments: Iterable[str]) -> None:
    keywords = dict.fromkeys(arguments)
    try:
        inspect.signature(function).bind(**keywords)
    except TypeError as error:
        raise InputError(f"{what} must take the keyword arguments {', '.join(keywords)}: {error}.") from None
