"""verl's stock entry point and config."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache
from types import SimpleNamespace

from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from support import ROOT, read_rows
from verl_ext.config.view import RunConfig

PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
MODULES = "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES"

#: What stock verl needs to run on a CPU: our platform and rollout server. Its trainer and engine are its own.
STOCK_ON_A_CPU = [
    *("trainer.n_gpus_per_node=1", "+ray_kwargs.ray_init.num_gpus=1", "ray_kwargs.ray_init.num_cpus=8"),
    *("+ray_kwargs.ray_init.include_dashboard=false", "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"),
    *("data.dataloader_num_workers=0", "reward.num_workers=1", "trainer.device=cpu"),
    *(
        f"+ray_kwargs.ray_init.runtime_env.env_vars.{variable}"
        for variable in ("VERL_PLATFORM=cpu", "VERL_ENGINE_DEVICE=cuda", "VERL_DISABLE_FLASH_ATTN_CE='1'")
    ),
    f"ray_kwargs.ray_init.runtime_env.py_executable='{sys.executable} -m verl_ext.cpu.forking verl'",
    *(
        f"actor_rollout_ref.{setting}"
        for setting in (
            *("rollout.name=transformers", "rollout.dtype=float32", "rollout.tensor_model_parallel_size=1"),
            *("rollout.agent.num_workers=1", "model.use_remove_padding=false", "actor.strategy=fsdp2"),
            "actor.fsdp_config.use_torch_compile=false",
        )
    ),
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
]
STOCK_VARIABLES = {"RAY_worker_register_timeout_seconds": "600", "RAY_enable_worker_prestart": "0"}


def compose_config(*overrides):
    """As Hydra composes it. Reading verl's files takes a second, so each choice of files is read once."""
    files = tuple(override for override in overrides if override.lstrip("+").startswith(("ext=", "model_engine=")))
    config = _composed(files).copy()
    values = OverridesParser.create().parse_overrides([override for override in overrides if override not in files])
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return config


@cache
def _composed(files):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(files))


def main_ppo(folder, *overrides, recipe="agentic_rag", launcher=None, **env):
    """Runs with Ray kept on this machine. Gives the exit code, output, metrics by step, and what probes.py saw."""
    modules = "support.probes" + (",support.faults" if "FAIL_EPISODES" in env else "")
    probed = f"{MODULES}='{modules}'"
    command = launcher or [sys.executable, "-m", "verl.trainer.main_ppo", f"+ext={recipe}", "ext.device=cpu"]
    return run_training(folder, [*command, probed, *overrides], **env)


def run_training(folder, command, **env):
    """As `main_ppo`, for any command that ends in verl's overrides."""
    paths = {"VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"), "PROBES": str(folder), "PYTHONPATH": PYTHONPATH}
    logger = [] if any(str(part).startswith("trainer.logger=") for part in command) else ["trainer.logger=[file]"]
    result = subprocess.run(
        [ROOT / "scripts/local-ray", *command, *logger],
        cwd=folder,
        env={**os.environ, **paths, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    def rows(name):
        return read_rows(path) if (path := folder / f"{name}.jsonl").exists() else []

    return SimpleNamespace(
        code=result.returncode,
        output=result.stdout,
        folder=folder,
        steps={row["step"]: row["data"] for row in rows("metrics")},
        tokens=sum((Counter({row["pass"]: row["tokens"]}) for row in rows("passes")), Counter()),
        episodes=rows("episodes"),
        updates=rows("updates"),
    )


def varied(recipe, *overrides):
    """The `RunConfig` of a recipe on the CPU."""
    config = compose_config(f"+ext={recipe}", "ext.device=cpu")
    OmegaConf.set_struct(config.ext.rewards.custom, False)
    config.merge_with_dotlist(list(overrides))
    return RunConfig(config)
