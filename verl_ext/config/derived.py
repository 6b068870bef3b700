"""What follows from several of verl's own settings."""

from omegaconf import DictConfig

_DTYPES = {"32": "float32", "fp32": "float32", "16": "float16", "fp16": "float16", "bf16": "bfloat16"}


def has_own_grpo(config: DictConfig) -> bool:
    """Whether the outcome advantage is ours, from before rejection. A KL term in the reward is known only after it."""
    return config.algorithm.adv_estimator == "grpo" and not config.algorithm.use_kl_in_reward


def has_critic(config: DictConfig) -> bool:
    """As verl decides it, but without its warning."""
    if config.critic.enable is None:
        return config.algorithm.adv_estimator == "gae"
    return config.critic.enable


def has_reference(config: DictConfig) -> bool:
    """Whether a reference model is loaded. Under LoRA the actor without its adapter serves."""
    parts = config.actor_rollout_ref
    has_kl = config.algorithm.use_kl_in_reward or parts.actor.use_kl_loss
    return has_kl and not (parts.model.lora_rank > 0 or parts.model.lora_adapter_path)


def has_adaptive_kl(config: DictConfig) -> bool:
    """Whether the reward has a KL term whose coefficient changes during the run."""
    return config.algorithm.use_kl_in_reward and config.algorithm.kl_ctrl.type == "adaptive"


def rank_count(config: DictConfig) -> int:
    """The training ranks on all nodes."""
    return config.trainer.n_gpus_per_node * config.trainer.nnodes


def reserved_cpus(config: DictConfig) -> int:
    """The CPUs that verl and TransferQueue take from Ray and idle on. With fewer they wait for ever."""
    return 3 * rank_count(config) + config.transfer_queue.backend.SimpleStorage.num_data_storage_units + 1


def compute_dtype(config: DictConfig) -> str:
    """The dtype of the actor's arithmetic, by torch's name."""
    precision = config.actor_rollout_ref.actor.fsdp_config.mixed_precision or {}
    name = str(precision.get("param_dtype", "bf16"))
    return _DTYPES.get(name, name)
