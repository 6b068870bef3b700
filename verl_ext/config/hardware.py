"""Choosing between GPUs and the CPU backend, for the resolvers that the configs use."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf


class Choice(NamedTuple):
    device: str
    reason: str


def choose_device(config: DictConfig) -> Choice:
    """Follow `ext.device`. `auto` takes the CPU only when nothing hints at GPUs, even ones that do not work."""
    if config.ext.device != "auto":
        return Choice(config.ext.device, f"ext.device={config.ext.device}")
    if config.trainer.nnodes > 1:
        return Choice("cuda", f"trainer.nnodes={config.trainer.nnodes}")
    if address := cluster_address(config):
        return Choice("cuda", f"a Ray cluster at {address}")
    if local_gpus() or nvidia_device_files():
        return Choice("cuda", "an NVIDIA device")
    return Choice("cpu", "no NVIDIA device and no Ray cluster")


def cluster_address(config: DictConfig) -> str | None:
    """The running Ray cluster that `ray.init` would join."""
    address = config.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS")
    if address:
        return None if address == "local" else address
    started = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()) / "ray" / "ray_current_cluster"
    return started.read_text().strip() if started.is_file() else None


def local_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def nvidia_device_files() -> bool:
    """Whether the driver shows a GPU, even if this build of torch cannot use it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _by_device(on_cuda: Any, on_cpu: Any, *, _root_: DictConfig) -> Any:
    return on_cpu if choose_device(_root_).device == "cpu" else on_cuda


def _per_rank(count: int, *, _root_: DictConfig) -> int:
    return count * _root_.trainer.n_gpus_per_node * _root_.trainer.nnodes


def _kept_instances(*, _root_: DictConfig) -> int:
    """How many of a step's instances rejection keeps, rounded up until their rows fill every rank's micro-batches."""
    from verl_ext.rejection import whole_batches

    batch, rejection, parts = _root_.data.train_batch_size, _root_.ext.rejection, _root_.actor_rollout_ref
    if rejection.rule == "none" or not isinstance(rejection.keep, float):  # the schema reports what is no share
        return batch
    micro_batch = 1 if parts.actor.use_dynamic_bsz else parts.actor.ppo_micro_batch_size_per_gpu or 1
    rows = _per_rank(micro_batch, _root_=_root_)
    return min(batch, whole_batches(rejection.keep * batch, rows // math.gcd(rows, parts.rollout.n)))


def register_resolvers() -> None:
    """`${ext.by_device:ON_CUDA,ON_CPU}`, `${ext.gpus:}`, `${ext.per_rank:N}` and `${ext.kept_instances:}`."""
    OmegaConf.register_new_resolver("ext.kept_instances", _kept_instances, replace=True)
    OmegaConf.register_new_resolver("ext.by_device", _by_device, replace=True)
    OmegaConf.register_new_resolver("ext.per_rank", _per_rank, replace=True)
    OmegaConf.register_new_resolver("ext.gpus", lambda: local_gpus() or 8, replace=True)  # 8 is verl's default
