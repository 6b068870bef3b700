"""Everything that can be known of a training run without starting Ray."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_automatic_config_search_path
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from packaging.requirements import Requirement
from verl.trainer import main_ppo
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import validate_config
from yaml import YAMLError

from ragen_tasks.errors import InputError
from verl_ext.config import hardware
from verl_ext.config.view import RunConfig
from verl_ext.trainer.launch.checks import check_run
from verl_ext.trainer.launch.faults import all_faults
from verl_ext.trainer.launch.machines import settle_hardware
from verl_ext.trainer.launch.resuming import Finished

_SHOWN = ("ragen-agent-eval", "verl", "lm-eval", "torch", "transformers", "ray", "vllm")


def examine(
    overrides: Sequence[str], path: str | None = None, name: str | None = None, folder: str | None = None
) -> Iterator[str]:
    """A line for each finding, and then one `InputError` for all faults.

    `path`, `name` and `folder` are Hydra's `--config-path`, `--config-name` and `--config-dir`.
    """
    yield f"Python {platform.python_version()}, " + ", ".join(
        f"{package} {_installed(package) or 'absent'}" for package in _SHOWN
    )
    compose = partial(_compose, path or "config", name or "ppo_trainer", folder)
    is_given = any(override.lstrip("+").startswith("ext=") for override in overrides)
    if not is_given and "verl_ext" not in compose(own for own in overrides if own.startswith("hydra.")).hydra.callbacks:
        overrides = ["+ext=agentic_rag", *overrides]
        yield "No +ext= was given, so this is for +ext=agentic_rag."
    config = RunConfig(compose(overrides))
    runs_here = bool(hardware.local_gpus() or hardware.nvidia_device_files())
    with all_faults() as faults:
        with faults:
            yield settle_hardware(config, runs_here)
        config.ext.specs()  # all that follows reads them
        if config.select("model_engine", "dp") != "dp":  # refused, and its sections have other keys
            return
        if not runs_here and config.device == "cuda":
            yield "This machine has no GPU, so the GPUs, their driver and vLLM are not checked."
        yield from _version_conflicts(["train", "vllm"] if config.rollout.name == "vllm" else ["train"])
        with faults:
            try:
                yield from check_run(config)
            except Finished as reason:
                yield str(reason)
        _validate_as_verl(config, runs_here, is_sound=not faults.lines)


def _compose(path: str, name: str, folder: str | None, overrides: Iterable[str]) -> DictConfig:
    """As `main_ppo` does. Hydra's public `compose` takes no `--config-dir`, nor a path relative to that file."""
    setup_globals()
    search = create_automatic_config_search_path(main_ppo.__file__, None, path)
    if folder:
        if not Path(folder).is_dir():
            raise InputError(f"--config-dir: {folder} is no folder.")
        search.prepend("command-line", f"file://{Path(folder).absolute()}", anchor="schema")
    try:
        return ConfigLoaderImpl(search).load_configuration(name, list(overrides), RunMode.RUN)
    except (HydraException, ValueError, YAMLError) as error:
        raise InputError(str(error) or str(error.__cause__)) from None


def _validate_as_verl(config: RunConfig, runs_here: bool, is_sound: bool) -> None:
    if not runs_here and config.device == "cuda" and not _installed("vllm"):
        config.model.lora.merge = True  # or verl would import vLLM, to check a LoRA's rank
    try:
        with redirect_stdout(None):
            # A critic's check opens its model, which could repeat an earlier fault.
            validate_config(config.raw, need_reference_policy(config.raw), config.has_critic and is_sound)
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
