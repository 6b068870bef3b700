"""Everything that can be known of a training run without starting Ray."""

import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, requires, version

from hydra import compose, initialize_config_module
from hydra.errors import HydraException
from packaging.requirements import Requirement
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import validate_config

from ragen_tasks.errors import InputError
from verl_ext.config import hardware
from verl_ext.config.view import RunConfig
from verl_ext.trainer.launch.checks import check_run
from verl_ext.trainer.launch.machines import settle_hardware
from verl_ext.trainer.launch.resuming import Finished

_SHOWN = ("ragen-agent-eval", "verl", "lm-eval", "torch", "transformers", "ray", "vllm")


def examine(overrides: Sequence[str]) -> Iterator[str]:
    """A line for each finding. The first fault raises `InputError`."""
    yield f"Python {platform.python_version()}, " + ", ".join(
        f"{name} {_installed(name) or 'absent'}" for name in _SHOWN
    )
    if not any(override.lstrip("+").startswith("ext=") for override in overrides):
        overrides = ["+ext=agentic_rag", *overrides]
        yield "No +ext= was given, so this is for +ext=agentic_rag."
    try:
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = RunConfig(compose("ppo_trainer", list(overrides)))
    except HydraException as error:
        raise InputError(str(error)) from None
    runs_here = bool(hardware.local_gpus() or hardware.nvidia_device_files())
    yield settle_hardware(config, runs_here)
    if not runs_here and config.device == "cuda":
        yield "This machine has no GPU, so the GPUs, their driver and vLLM are not checked."
    yield from _version_conflicts(["train", "vllm"] if config.rollout.name == "vllm" else ["train"])
    try:
        yield from check_run(config)
    except Finished as reason:
        yield str(reason)
        return
    try:
        validate_config(config.raw, need_reference_policy(config.raw), config.has_critic)
    except Exception as error:
        raise InputError(f"verl refuses this config: {error}") from None


def _installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _version_conflicts(extras: Sequence[str]) -> Iterator[str]:
    """The shown packages whose versions are not the ones that we or verl ask for."""
    for owner in ("ragen-agent-eval", "verl"):
        for needed in map(Requirement, requires(owner) or ()):
            applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras)
            found = _installed(needed.name) if applies and needed.name in _SHOWN else None
            if found and not needed.specifier.contains(found, prereleases=True):
                yield f"WARNING: {owner} asks for {needed.name}{needed.specifier}, but {found} is installed."
