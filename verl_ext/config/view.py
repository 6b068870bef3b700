"""verl's config as the launch and the trainer read it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf, open_dict

from verl_ext.config import hardware

if TYPE_CHECKING:
    from verl_ext.config.schema import ExtSettings

_DTYPES = {"32": "float32", "fp32": "float32", "16": "float16", "fp16": "float16", "bf16": "bfloat16"}


class RunConfig:
    """Our validated settings, verl's sections under short names, and what follows from several of their keys.

    The sections are those of `raw` and not copies, so what is written to them reaches verl.
    """

    def __init__(self, raw: DictConfig) -> None:
        self.raw, parts = raw, raw.actor_rollout_ref
        self.model, self.actor, self.rollout, self.critic = parts.model, parts.actor, parts.rollout, raw.critic
        self.data, self.algorithm, self.reward, self.trainer = raw.data, raw.algorithm, raw.reward, raw.trainer
        self.ray_init = raw.ray_kwargs.ray_init

    @cached_property
    def ext(self) -> "ExtSettings":
        """As they were when first read. The launch writes its choices to `raw`, for the workers."""
        from verl_ext.config.schema import ExtSettings  # Hydra imports this module for every program

        return ExtSettings.of(self.raw.ext)

    def select(self, key: str, default: Any = None) -> Any:
        """The value of a dotted key, in which `~` stands for `actor_rollout_ref`."""
        return OmegaConf.select(self.raw, key.replace("~", "actor_rollout_ref"), default=default)

    def is_recipes(self, key: str) -> bool:
        """Whether a key of `trainer` is still one of a recipe's interpolations, and so not the user's."""
        return str(self.trainer._get_node(key)).startswith(("${ext.", "${oc.create:[console]"))

    def give_workers(self, **variables: str) -> None:
        """Set environment variables in Ray's workers, but for those that the config sets."""
        with open_dict(self.worker_variables):
            for name, value in variables.items():
                self.worker_variables.setdefault(name, value)

    @property
    def worker_variables(self) -> DictConfig:
        return self.ray_init.runtime_env.env_vars

    @property
    def device(self) -> str:
        return hardware.choose_device(self.raw).device

    @property
    def cluster_address(self) -> str | None:
        return hardware.cluster_address(self.raw)

    @property
    def batch_size(self) -> int:
        """The instances of a step."""
        return self.data.train_batch_size

    @property
    def rollouts(self) -> int:
        """The episodes of an instance, in training."""
        return self.rollout.n

    @property
    def ranks(self) -> int:
        """The training ranks on all nodes."""
        return self.trainer.n_gpus_per_node * self.trainer.nnodes

    @property
    def reserved_cpus(self) -> int:
        """The CPUs that verl and TransferQueue take from Ray and idle on. With fewer they wait for ever."""
        return 3 * self.ranks + self.raw.transfer_queue.backend.SimpleStorage.num_data_storage_units + 1

    @property
    def has_own_grpo(self) -> bool:
        """Whether the outcome advantage is ours, from before rejection. A KL term in the reward is known only later."""
        return self.algorithm.adv_estimator == "grpo" and not self.algorithm.use_kl_in_reward

    @property
    def is_async(self) -> bool:
        """Whether episodes play on across weight updates. The launch gives the mode the name of our trainer for it."""
        return self.trainer.v1.trainer_mode in ("colocate_async", "verl_ext_async")

    @cached_property
    def teacher(self) -> DictConfig | None:
        """Its section, in a run that distils. The trainer reads this before it turns verl's own teachers off."""
        return self.raw.distillation.teacher_models.teacher_model if self.raw.distillation.enabled else None

    @property
    def has_critic(self) -> bool:
        """As verl decides it, but without its warning."""
        return self.algorithm.adv_estimator == "gae" if self.critic.enable is None else self.critic.enable

    @property
    def trained_roles(self) -> list[str]:
        """The keys of the sections whose models have an optimizer."""
        return ["actor_rollout_ref.actor", "critic"] if self.has_critic else ["actor_rollout_ref.actor"]

    @property
    def has_adaptive_kl(self) -> bool:
        """Whether the reward has a KL term whose coefficient changes during the run."""
        return self.algorithm.use_kl_in_reward and self.algorithm.kl_ctrl.type == "adaptive"

    @property
    def compute_dtype(self) -> str:
        """The dtype of the actor's arithmetic, by torch's name."""
        name = str((self.actor.fsdp_config.mixed_precision or {}).get("param_dtype", "bf16"))
        return _DTYPES.get(name, name)
