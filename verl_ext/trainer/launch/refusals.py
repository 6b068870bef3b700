"""The settings of verl that we cannot serve, each with its reason."""

from typing import Any

import verl
from omegaconf import DictConfig, OmegaConf

from ragen_tasks.errors import InputError, needing_extra
from verl_ext.config.derived import has_critic, rank_count
from verl_ext.config.hardware import choose_device
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer import NAME

VERL_VERSION = "0.9.1"

_NO_SEQUENCE_PARALLELISM = ((1,), "sequence parallelism bypasses the pop mask")
_FSDP_ONLY = (("fsdp", "fsdp2"), "the pop mask is in the FSDP engine")
_SYNCHRONOUS = "episodes are packed by our subclass of the synchronous v1 trainer"
_SAVED_AT_ONCE = ((False,), "a checkpoint would count before it is whole")

#: For each setting, the values that work and why others do not.
_SUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "model_engine": (("dp",), "the pop mask is in the FSDP engine"),
    "trainer.use_v1": ((True,), _SYNCHRONOUS),
    "trainer.v1.trainer_mode": ((NAME,), _SYNCHRONOUS),
    "trainer.resume_mode": (("auto", "disable", "resume_path"), "verl has no such mode"),
    "actor_rollout_ref.actor.strategy": _FSDP_ONLY,
    "actor_rollout_ref.ref.strategy": _FSDP_ONLY,
    "critic.strategy": _FSDP_ONLY,
    "actor_rollout_ref.actor.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.ref.fsdp_config.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "critic.fsdp.ulysses_sequence_parallel_size": _NO_SEQUENCE_PARALLELISM,
    "actor_rollout_ref.actor.checkpoint.async_save": _SAVED_AT_ONCE,
    "critic.checkpoint.async_save": _SAVED_AT_ONCE,
    "critic.model.use_fused_kernels": ((False,), "they give log-probabilities, not values"),
    "actor_rollout_ref.model.lora.rank": ((0,), "that is Megatron's key, and FSDP reads model.lora_rank"),
    "actor_rollout_ref.rollout.logprobs_mode": (("processed_logprobs",), "the trainer's include the temperature"),
    "reward.reward_model.enable": ((False,), "it would read packed sequences without the pop mask"),
    "distillation.enabled": ((False,), "the teacher would read packed rows without the pop mask"),
}


def refuse_unsupported(config: DictConfig, ext: ExtSettings) -> None:
    """Raise `InputError` for another verl, or for a setting of its that cannot work here."""
    if verl.__version__ != VERL_VERSION:
        raise InputError(f"verl {verl.__version__} is not supported. Run: pip install verl=={VERL_VERSION}")
    with needing_extra("train"):  # verl by itself lacks it, and only Ray's workers would notice
        import transfer_queue  # noqa: F401
    for key, (values, reason) in _SUPPORTED.items():
        if (value := OmegaConf.select(config, key, default=values[0])) not in values:
            raise InputError(f"{key}={value} is not supported: {reason}. Use {' or '.join(map(str, values))}.")
    roles = ("actor_rollout_ref.actor", "actor_rollout_ref.ref", "critic")
    on_fsdp1 = [role for role in roles if OmegaConf.select(config, f"{role}.strategy") == "fsdp"]
    if on_fsdp1 and choose_device(config).device == "cpu":
        raise InputError(f"{on_fsdp1[0]}.strategy=fsdp needs GPUs. On the CPU, use fsdp2.")
    if ext.bi_level_gae and config.algorithm.adv_estimator != "gae":
        raise InputError("ext.bi_level_gae needs a critic's values. Set algorithm.adv_estimator=gae, or turn it off.")
    dapo = config.algorithm.filter_groups
    if dapo and dapo.enable and not dapo.metric:
        raise InputError("algorithm.filter_groups has no metric. Set algorithm.filter_groups.metric=reward.")
    if dapo and dapo.enable and config.actor_rollout_ref.rollout.n < 2:
        raise InputError("algorithm.filter_groups compares an instance's rollouts. Raise actor_rollout_ref.rollout.n.")
    if dapo and dapo.enable and dapo.metric in ("seq_reward", "seq_final_reward"):
        raise InputError(f"{dapo.metric} is a name of older verls. Set algorithm.filter_groups.metric=reward.")
    if not ext.tasks and "ext" in config.data:
        raise InputError("ext.tasks is empty. Name a task, or use +ext=pop_mask with a dataset of your own.")
    if ext.tasks and "ext" not in config.data:
        raise InputError("+ext=pop_mask is for a dataset of your own. For ext.tasks, use +ext=starpo or agentic_rag.")
    if config.actor_rollout_ref.rollout.temperature <= 0:
        raise InputError("Greedy rollouts have no policy gradient. Raise actor_rollout_ref.rollout.temperature.")


def refuse_uneven_ranks(config: DictConfig) -> None:
    """verl finds these out only after a whole step's rollouts, or when it starts its servers."""
    ranks, rollout = rank_count(config), config.actor_rollout_ref.rollout
    roles = ["actor_rollout_ref.actor"]
    if has_critic(config):
        roles.append("critic")
    for role in roles:
        if (rows := OmegaConf.select(config, f"{role}.ppo_mini_batch_size") * rollout.n) % ranks:
            raise InputError(
                f"A mini-batch of {rows} episodes does not divide among {ranks} ranks. Change "
                f"{role}.ppo_mini_batch_size, data.train_batch_size or actor_rollout_ref.rollout.n."
            )
    if ranks % rollout.tensor_model_parallel_size:
        raise InputError(f"actor_rollout_ref.rollout.tensor_model_parallel_size must divide the {ranks} rank(s).")
