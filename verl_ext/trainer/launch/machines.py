"""Fitting a run's config to the machines that it has: the CPU, local GPUs or a Ray cluster."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from ragen_tasks.errors import InputError
from verl_ext.config import hardware
from verl_ext.config.derived import rank_count
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer import TRANSFORMERS_ROLLOUT
from verl_ext.trainer.launch.refusals import refuse_unsupported

#: Where our data lies. No secret belongs here, since verl prints its settings.
_FORWARDED = ("RAGEN_WEBSHOP_DIR", "RAGEN_CACHE_DIR")
_PATH_KEYS = (
    "ext.tasks",
    *(f"ext.env.{key}" for key in ("questions", "corpus", "index", "encoder", "levels", "data_dir")),
    "data.train_files",
    "data.val_files",
    "actor_rollout_ref.model.path",
    "actor_rollout_ref.model.lora_adapter_path",
    "critic.model.path",
    "trainer.resume_from_path",
)


def settle_hardware(config: DictConfig, ext: ExtSettings) -> str:
    """Replace every interpolation by its value, and describe the result.

    The choice must be made here: Ray may hide the GPUs from the process that runs the trainer.
    """
    ext.specs()  # a fault in the tasks reads better here than from inside a resolver
    refuse_unsupported(config, ext)
    device, reason = hardware.choose_device(config)
    config.ext.device = device
    for section in config:
        if section != "hydra" and OmegaConf.is_config(config[section]):
            OmegaConf.resolve(config[section])
    config.data.ext = "${ext}"  # the dataset's copy follows what is settled from here on
    ranks = rank_count(config)
    if device == "cpu":
        _use_cpu(config, ranks)
    elif hardware.cluster_address(config):
        _use_cluster(config)
    else:
        _check_local_gpus(config, reason)
        _offer_cpus(config, ranks)
    parts = config.actor_rollout_ref
    return (
        f"training on {'the CPU' if device == 'cpu' else f'{ranks} GPU(s)'} ({reason}): {parts.model.path}, "
        f"{parts.rollout.name} rollouts, {parts.actor.strategy}, "
        f"{config.data.train_batch_size} instances x {parts.rollout.n} rollouts a step."
    )


def _use_cpu(config: DictConfig, ranks: int) -> None:
    if config.trainer.nnodes > 1:
        raise InputError("The CPU backend runs on one machine. Set trainer.nnodes=1, or ext.device=cuda.")
    _offer_cpus(config, ranks)
    ray_init = config.ray_kwargs.ray_init
    with open_dict(ray_init):
        # verl schedules by GPUs, so each rank gets a logical one.
        ray_init.num_gpus = ranks
        ray_init.address = "local"
        # The dashboard starts many processes at once. On a few busy cores, Ray's own start then times out.
        ray_init.setdefault("include_dashboard", False)
        ray_init.runtime_env.env_vars = {
            "VERL_PLATFORM": "cpu",
            "VERL_DISABLE_FLASH_ATTN_CE": "1",
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, _cores() // ranks))),  # Ray's default is 1
            "TQ_NUM_THREADS": "2",
            **ray_init.runtime_env.env_vars,
        }
        if config.actor_rollout_ref.rollout.name == TRANSFORMERS_ROLLOUT:
            from verl_ext.cpu.forking import fork_workers

            fork_workers(ray_init.runtime_env)
            config.actor_rollout_ref.model.lora.merge = False  # the server merges adapters itself; verl rounds to bf16
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray refuses more GPUs, even logical ones, than this lists


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _offer_cpus(config: DictConfig, ranks: int) -> None:
    """verl and TransferQueue reserve CPUs that they idle on, and wait for ever where there are too few."""
    ray_init, units = config.ray_kwargs.ray_init, config.transfer_queue.backend.SimpleStorage.num_data_storage_units
    needed = 3 * ranks + units + 2
    if ray_init.num_cpus is None and _cores() < needed:
        ray_init.num_cpus = needed


def _use_cluster(config: DictConfig) -> None:
    """A cluster's workers have neither this process's folder nor its environment."""

    def absolute(value: Any) -> Any:
        if OmegaConf.is_list(value):
            return [absolute(item) for item in value]
        return str(Path(value).absolute()) if value and Path(value).exists() else value

    for key in _PATH_KEYS:
        if value := OmegaConf.select(config, key):
            OmegaConf.update(config, key, absolute(value))
    config.trainer.default_local_dir = str(Path(config.trainer.default_local_dir).absolute())
    with open_dict(config):
        for name in _FORWARDED:
            if value := os.environ.get(name):
                config.ray_kwargs.ray_init.runtime_env.env_vars.setdefault(name, absolute(value))


def _check_local_gpus(config: DictConfig, reason: str) -> None:
    if config.trainer.nnodes > 1:
        raise InputError(f"trainer.nnodes={config.trainer.nnodes} needs a running Ray cluster. Set RAY_ADDRESS.")
    if not hardware.local_gpus():
        raise InputError(
            f"GPUs were chosen ({reason}), but torch can use none. Check the driver, CUDA_VISIBLE_DEVICES and that "
            "torch is a CUDA build; or set ext.device=cpu."
        )
    if config.actor_rollout_ref.rollout.name == "vllm" and find_spec("vllm") is None:
        raise InputError("Training on GPUs needs vLLM. Run: pip install 'ragen-agent-eval[vllm]'")
