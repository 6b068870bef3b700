"""Choosing between GPUs and the CPU backend."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig


class DeviceChoice(NamedTuple):
    """`cpu` or `cuda`, and why."""

    device: str
    reason: str


def choose_device(config: DictConfig) -> DeviceChoice:
    """Follow `ext.device`. `auto` takes the CPU only when nothing hints at GPUs, even ones that do not work."""
    if config.ext.device != "auto":
        return DeviceChoice(config.ext.device, f"ext.device={config.ext.device}")
    if config.trainer.nnodes > 1:
        return DeviceChoice("cuda", f"trainer.nnodes={config.trainer.nnodes}")
    if address := cluster_address(config):
        return DeviceChoice("cuda", f"a Ray cluster at {address}")
    if local_gpus() or nvidia_device_files():
        return DeviceChoice("cuda", "an NVIDIA device")
    return DeviceChoice("cpu", "no NVIDIA device and no Ray cluster")


def cluster_address(config: DictConfig) -> str | None:
    """The running Ray cluster that `ray.init` would join."""
    address = config.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS")
    if address:
        return None if address == "local" else address
    started = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()) / "ray" / "ray_current_cluster"
    return started.read_text().strip() if started.is_file() else None


def local_gpus() -> int:
    """How many GPUs torch can use on this machine."""
    import torch

    return torch.cuda.device_count()


def nvidia_device_files() -> bool:
    """Whether the driver shows a GPU, even if this build of torch cannot use it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))
