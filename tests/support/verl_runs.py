"""verl's stock entry point and config."""

import copy
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from types import SimpleNamespace

from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from support import ROOT, read_rows
from verl_ext.config.schema import ExtSettings

PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests")])


def compose_config(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def with_ext(config):
    """A config and its validated settings, as most of the trainer's parts take them."""
    return config, ExtSettings.of(config.ext)


def main_ppo(folder, *overrides, recipe="agentic_rag", **env):
    """Runs with Ray kept on this machine. Gives the exit code, output, metrics by step, and what probes.py saw."""
    modules = "verl_ext.trainer.plugin,support.probes" + (",support.faults" if "FAIL_EPISODES" in env else "")
    probed = f"ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES='{modules}'"
    command = [ROOT / "scripts/local-ray", sys.executable, "-m", "verl.trainer.main_ppo", f"+ext={recipe}"]
    paths = {"VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"), "PROBES": str(folder), "PYTHONPATH": PYTHONPATH}
    result = subprocess.run(
        [*command, "ext.device=cpu", "trainer.logger=[file]", probed, *overrides],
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
    """`with_ext` of a recipe on the CPU. Hydra is slow, so each is composed once, and overrides are laid over it."""
    config = copy.deepcopy(_composed(recipe))
    OmegaConf.set_struct(config.ext.rewards.custom, False)
    config.merge_with_dotlist(list(overrides))
    return with_ext(config)


@cache
def _composed(recipe):
    return compose_config(f"+ext={recipe}", "ext.device=cpu")
